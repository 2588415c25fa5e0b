; Where the pool's threads run. portable.ll stands in for this file on other systems.
;
; BLAS's threads spin for a long time after a call. Linux then finds no idle core for a worker, wakes it on
; the core of whoever woke it, and leaves the two there to take turns.

declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_getcpu()
declare i32 @sched_setaffinity(i32, i64, ptr)

; Negative if it is unknown.
define internal i32 @core() {
  %core = call i32 @sched_getcpu()
  ret i32 %core
}

; Moves the thread to another core if it is on this one and may. Its affinity ends up as it was.
define internal void @leave_core(i32 %core) {
entry:
  %mask = alloca [16 x i64], align 8
  %mine = call i32 @core()
  %known = icmp ult i32 %core, 1024
  %same = icmp eq i32 %mine, %core
  %shared = and i1 %known, %same
  br i1 %shared, label %ask, label %done

ask:
  %status = call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %told = icmp eq i32 %status, 0
  br i1 %told, label %move, label %done

move:  ; The system refuses a mask without cores.
  %byte = lshr i32 %core, 3
  %byte.at = getelementptr i8, ptr %mask, i32 %byte
  %place = and i32 %core, 7
  %wide.bit = shl i32 1, %place
  %bit = trunc i32 %wide.bit to i8
  %keep = xor i8 %bit, -1
  %allowed = load i8, ptr %byte.at
  %elsewhere = and i8 %allowed, %keep
  store i8 %elsewhere, ptr %byte.at
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %mask)
  store i8 %allowed, ptr %byte.at
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %mask)
  br label %done

done:
  ret void
}
