; Starts and ends the workers of pool.ll.
;
; This is called from Python with the GIL held, so that no interruption can leave it half done.

@ready = external global i64  ; seats with a thread in them, the caller's included

declare ptr @PyThread_allocate_lock()
declare ptr @memset(ptr, i32, i64)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)

; Starts one worker if fewer than `wanted` threads are ready. Returns its pthread_t, or 0.
define i64 @add_worker(i64 %wanted, ptr %attributes) {
entry:
  %me = load atomic i64, ptr @ready monotonic, align 8
  %needed = icmp ult i64 %me, %wanted
  br i1 %needed, label %furnish, label %none

furnish:
  %seat = getelementptr %Seat, ptr @seats, i64 %me
  %callers.lock = call i1 @give_lock(ptr @seats)
  %workers.lock = call i1 @give_lock(ptr %seat)
  %furnished = and i1 %callers.lock, %workers.lock
  br i1 %furnished, label %start, label %none

start:
  %ticket.at = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %thread.at = getelementptr %Seat, ptr %seat, i32 0, i32 4
  store atomic i64 0, ptr %ticket.at monotonic, align 8
  %argument = inttoptr i64 %me to ptr
  %error = call i32 @pthread_create(ptr %thread.at, ptr %attributes, ptr @worker, ptr %argument)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %none, label %started

started:
  %ready = add i64 %me, 1
  store atomic i64 %ready, ptr @ready release, align 8
  %thread = load i64, ptr %thread.at
  ret i64 %thread

none:
  ret i64 0
}

define internal i1 @give_lock(ptr %seat) {
entry:
  %lock.at = getelementptr %Seat, ptr %seat, i32 0, i32 3
  %old = load ptr, ptr %lock.at
  %has.one = icmp ne ptr %old, null
  br i1 %has.one, label %yes, label %allocate

allocate:
  %lock = call ptr @PyThread_allocate_lock()
  %failed = icmp eq ptr %lock, null
  br i1 %failed, label %no, label %hold

hold:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  store ptr %lock, ptr %lock.at
  br label %yes

yes:
  ret i1 true

no:
  ret i1 false
}

; Ends every worker, unless a loop is running.
define void @dismiss_workers() {
entry:
  %was.busy = atomicrmw xchg ptr @busy, i64 1 acquire
  %ours = icmp eq i64 %was.busy, 0
  br i1 %ours, label %loop, label %done

loop:
  %ready = load atomic i64, ptr @ready monotonic, align 8
  %last = sub i64 %ready, 1
  %alone = icmp eq i64 %last, 0
  br i1 %alone, label %leave, label %dismiss

dismiss:
  %seat = getelementptr %Seat, ptr @seats, i64 %last
  %ticket.at = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %thread.at = getelementptr %Seat, ptr %seat, i32 0, i32 4
  store atomic i64 -1, ptr %ticket.at monotonic, align 8
  call void @wake(ptr %seat)
  %thread = load i64, ptr %thread.at
  call i32 @pthread_join(i64 %thread, ptr null)
  store atomic i64 %last, ptr @ready monotonic, align 8
  br label %loop

leave:
  store atomic i64 0, ptr @busy release, align 8
  br label %done

done:
  ret void
}

; In the child of a fork no other thread exists, whatever the parent's were in the middle of.
define void @forget_workers() {
  %bytes = mul i64 $MOST_THREADS, 128
  call ptr @memset(ptr @seats, i32 0, i64 %bytes)
  store i64 0, ptr @busy
  store i64 1, ptr @ready
  ret void
}
