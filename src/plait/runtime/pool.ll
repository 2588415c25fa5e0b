; The thread pool. It is compiled with workers.ll, openmp.ll, and a file each for the processor and the system.
;
; One loop is shared at a time. Its iterations are cut into grains, and each thread's seat is dealt one
; contiguous range of them, the same from call to call. A thread claims grains from the front of its own
; range, and then from the back of the others'. The caller, in seat 0, does so too, so the loop ends
; even if no worker ever turns up.
;
; A loop cannot end while claimed grains are unreported. So a worker reads @job only after a claim has
; succeeded, and it does not matter how late it comes or which loop it was woken for. For the same
; reason a range says how many threads may claim from it, in the word that the claim swaps.

%Seat = type {
  i64,        ; 0 the range: threads << 48 | end << 24 | next
  i64,        ; 1 a ticket, which changes with each loop and is -1 when the worker must leave
  i64,        ; 2 whether the thread is asleep, or about to be. Whoever clears this releases the lock
  ptr,        ; 3 a PyThread lock, held at rest and used as a semaphore
  i64,        ; 4 the pthread_t
  i32,        ; 5 one more than the core of whoever has just woken it, or 0
  [10 x i64]  ; so that seats share no cache line
}
%Job = type {
  ptr,  ; 0 task
  ptr,  ; 1 context
  i64,  ; 2 the first iteration
  i64,  ; 3 iterations in a grain
  i64,  ; 4 how many grains, the first ones, have one iteration more
  i64   ; 5 the caller's floating-point mode
}

@seats = internal global [$MOST_THREADS x %Seat] zeroinitializer, align 128
@job = internal global %Job zeroinitializer, align 128
@unreported = internal global i64 0, align 128  ; grains
@busy = internal global i64 0, align 128        ; whether somebody is using the pool. Guards the next two
@ticket = internal global i64 0
@last_end = internal global i64 0               ; when the last loop ended

@callers = external global i64  ; see team.ll

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @clock_gettime(i32, ptr)
declare i64 @llvm.umin.i64(i64, i64)

; Runs task over [0, count) on up to `useful` threads, where 2 <= useful <= count. Other Python threads that
; are in a kernel count against `workers`, so that a pool of callers does not outnumber the cores.
define void @share(ptr %task, ptr %context, i64 %count, i64 %work, i64 %useful, i64 %workers) {
entry:
  br label %try

try:
  %first = phi i64 [ 0, %entry ], [ %stop, %meanwhile ]
  %left = sub i64 %count, %first
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %done, label %look

look:
  %callers = load atomic i64, ptr @callers monotonic, align 8
  %others = sub i64 %callers, 1
  %room = sub i64 %workers, %others
  %threads = call i64 @llvm.umin.i64(i64 %useful, i64 %room)
  %crowded = icmp slt i64 %room, 2
  br i1 %crowded, label %meanwhile, label %take

take:
  %was.busy = atomicrmw xchg ptr @busy, i64 1 acquire
  %ours = icmp eq i64 %was.busy, 0
  br i1 %ours, label %lead, label %meanwhile

meanwhile:  ; Other Python threads have the pool or the cores. Do a sixteenth alone, and look again.
  %sixteenth = lshr i64 %count, 4
  %some = add i64 %sixteenth, 1
  %slice = call i64 @llvm.umin.i64(i64 %some, i64 %left)
  %stop = add i64 %first, %slice
  call void %task(ptr %context, i64 %first, i64 %stop, i64 0)
  br label %try

lead:
  %worth = udiv i64 %work, $GRAIN_COST
  %allowed = mul i64 %threads, $MOST_GRAINS
  %wanted = call i64 @llvm.umin.i64(i64 %worth, i64 %allowed)
  %grains = call i64 @llvm.umin.i64(i64 %wanted, i64 %left)
  %length = udiv i64 %left, %grains
  %longer = urem i64 %left, %grains
  %mode = call i64 @float_mode()
  store ptr %task, ptr @job
  store ptr %context, ptr getelementptr (%Job, ptr @job, i32 0, i32 1)
  store i64 %first, ptr getelementptr (%Job, ptr @job, i32 0, i32 2)
  store i64 %length, ptr getelementptr (%Job, ptr @job, i32 0, i32 3)
  store i64 %longer, ptr getelementptr (%Job, ptr @job, i32 0, i32 4)
  store i64 %mode, ptr getelementptr (%Job, ptr @job, i32 0, i32 5)
  store atomic i64 %grains, ptr @unreported monotonic, align 8
  %parallel = load atomic ptr, ptr @parallel acquire, align 8
  %borrowed = icmp ne ptr %parallel, null
  br i1 %borrowed, label %borrow, label %own

borrow:  ; A worker of our own that is still about must not share a seat with a thread of OpenMP's.
  call void @deal(i64 %grains, i64 %threads, i64 1)
  call void @work_in_region(ptr %parallel, i64 %work, i64 %threads)
  br label %leave

own:
  call void @deal(i64 %grains, i64 %threads, i64 %threads)
  ; Waking a worker costs more than it can give to one short loop, unless more are likely to follow.
  %long = icmp uge i64 %work, $WAKING_COST
  %start = call i64 @now()
  %last.end = load i64, ptr @last_end
  %pause = sub i64 %start, %last.end
  %streak = icmp ult i64 %pause, $SPIN_NANOSECONDS
  %rouse = or i1 %long, %streak
  br i1 %rouse, label %wake, label %help

wake:
  call void @wake_children(i64 0, i64 %threads)
  br label %help

help:
  call void @work(i64 0, i64 %threads, i1 true)
  br label %collect

collect:
  %unreported = load atomic i64, ptr @unreported acquire, align 8
  %complete = icmp eq i64 %unreported, 0
  br i1 %complete, label %leave, label %wait

wait:
  call void @wait(ptr @seats, ptr @unreported, i64 %unreported)
  br label %collect

leave:
  %end = call i64 @now()
  store i64 %end, ptr @last_end
  store atomic i64 0, ptr @busy release, align 8
  br label %done

done:
  ret void
}

; The last seat first, so that a worker who sees its ticket finds its children's already there.
define internal void @deal(i64 %grains, i64 %threads, i64 %invited) {
entry:
  %old.ticket = load i64, ptr @ticket
  %ticket = add i64 %old.ticket, 1
  store i64 %ticket, ptr @ticket
  %tag = shl i64 %invited, 48
  br label %loop

loop:
  %left = phi i64 [ %threads, %entry ], [ %i, %loop ]
  %end = phi i64 [ %grains, %entry ], [ %begin, %loop ]
  %i = sub i64 %left, 1
  %scaled = mul i64 %grains, %i
  %begin = udiv i64 %scaled, %threads
  %high = shl i64 %end, 24
  %bounds = or i64 %high, %begin
  %range = or i64 %tag, %bounds
  %range.at = getelementptr %Seat, ptr @seats, i64 %i, i32 0
  %ticket.at = getelementptr %Seat, ptr @seats, i64 %i, i32 1
  store atomic i64 %range, ptr %range.at release, align 8
  store atomic i64 %ticket, ptr %ticket.at release, align 8
  %all = icmp eq i64 %i, 0
  br i1 %all, label %done, label %loop

done:
  ret void
}

; Visits every range once, starting with the thread's own, and then reports what it has done.
; A thread that the loop cannot end without is `sure` that the ranges are meant for it.
define internal void @work(i64 %me, i64 %threads, i1 %sure) {
entry:
  br label %loop

loop:
  %step = phi i64 [ 0, %entry ], [ %next, %loop ]
  %before = phi i64 [ 0, %entry ], [ %total, %loop ]
  %ahead = add i64 %me, %step
  %owner = urem i64 %ahead, %threads
  %grains = call i64 @drain(i64 %me, i64 %owner, i1 %sure)
  %total = add i64 %before, %grains
  %next = add i64 %step, 1
  %all = icmp eq i64 %next, %threads
  br i1 %all, label %visited, label %loop

visited:
  %nothing = icmp eq i64 %total, 0
  br i1 %nothing, label %done, label %report

report:
  %unreported = atomicrmw sub ptr @unreported, i64 %total seq_cst
  %last = icmp eq i64 %unreported, %total
  br i1 %last, label %tell, label %done

tell:
  call void @wake(ptr @seats)
  br label %done

done:
  ret void
}

; Claims and runs a quarter of what is left of a range until it is empty. Returns the grains it has run.
define internal i64 @drain(i64 %me, i64 %owner, i1 %sure) {
entry:
  %range.at = getelementptr %Seat, ptr @seats, i64 %owner, i32 0
  %own = icmp eq i64 %me, %owner
  br label %look

look:
  %total = phi i64 [ 0, %entry ], [ %total, %claim ], [ %more, %run ]
  %range = load atomic i64, ptr %range.at monotonic, align 8
  %threads = lshr i64 %range, 48
  %high = lshr i64 %range, 24
  %end = and i64 %high, u0xFFFFFF
  %next = and i64 %range, u0xFFFFFF
  %left = sub i64 %end, %next
  %any = icmp ne i64 %left, 0
  %invited = icmp ult i64 %me, %threads
  %welcome = or i1 %invited, %sure
  %open = and i1 %any, %welcome
  br i1 %open, label %claim, label %done

claim:
  %padded = add i64 %left, 3
  %grains = lshr i64 %padded, 2
  %without.front = add i64 %range, %grains
  %shifted = shl i64 %grains, 24
  %without.back = sub i64 %range, %shifted
  %rest = select i1 %own, i64 %without.front, i64 %without.back
  %swap = cmpxchg ptr %range.at, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look

run:
  %back = sub i64 %end, %grains
  %from = select i1 %own, i64 %next, i64 %back
  %to = add i64 %from, %grains
  %begin.iteration = call i64 @iteration(i64 %from)
  %end.iteration = call i64 @iteration(i64 %to)
  %task = load ptr, ptr @job
  %context = load ptr, ptr getelementptr (%Job, ptr @job, i32 0, i32 1)
  %mode = load i64, ptr getelementptr (%Job, ptr @job, i32 0, i32 5)
  call void @adopt_float_mode(i64 %mode)
  call void %task(ptr %context, i64 %begin.iteration, i64 %end.iteration, i64 %me)
  %more = add i64 %total, %grains
  br label %look

done:
  ret i64 %total
}

; Rounding and flush-to-zero are set per thread, and the result must not depend on who computes it.
define internal void @adopt_float_mode(i64 %mode) {
entry:
  %present = call i64 @float_mode()
  %same = icmp eq i64 %present, %mode
  br i1 %same, label %done, label %change

change:
  call void @write_float_mode(i64 %mode)
  br label %done

done:
  ret void
}

; Where a grain begins.
define internal i64 @iteration(i64 %grain) {
  %first = load i64, ptr getelementptr (%Job, ptr @job, i32 0, i32 2)
  %length = load i64, ptr getelementptr (%Job, ptr @job, i32 0, i32 3)
  %longer = load i64, ptr getelementptr (%Job, ptr @job, i32 0, i32 4)
  %even = mul i64 %grain, %length
  %extra = call i64 @llvm.umin.i64(i64 %grain, i64 %longer)
  %offset = add i64 %even, %extra
  %iteration = add i64 %first, %offset
  ret i64 %iteration
}

; A worker thread, from start to end. It never touches the interpreter.
define internal ptr @worker(ptr %argument) {
entry:
  %me = ptrtoint ptr %argument to i64
  %seat = getelementptr %Seat, ptr @seats, i64 %me
  %ticket.at = getelementptr %Seat, ptr %seat, i32 0, i32 1
  br label %look

look:
  %served = phi i64 [ 0, %entry ], [ %served, %wait ], [ %ticket, %serve ]
  %ticket = load atomic i64, ptr %ticket.at acquire, align 8
  %same = icmp eq i64 %ticket, %served
  br i1 %same, label %wait, label %news

wait:
  call void @wait(ptr %seat, ptr %ticket.at, i64 %served)
  br label %look

news:
  %dismissed = icmp eq i64 %ticket, -1
  br i1 %dismissed, label %done, label %serve

serve:
  %waker.at = getelementptr %Seat, ptr %seat, i32 0, i32 5
  %waker = atomicrmw xchg ptr %waker.at, i32 0 monotonic
  %core = sub i32 %waker, 1
  call void @leave_core(i32 %core)
  %range = load atomic i64, ptr %seat monotonic, align 8
  %threads = lshr i64 %range, 48
  call void @wake_children(i64 %me, i64 %threads)
  call void @work(i64 %me, i64 %threads, i1 false)
  br label %look

done:
  ret ptr null
}

; Spins, then sleeps, until the word is no longer `seen`. It may also return for no reason.
define internal void @wait(ptr %seat, ptr %word, i64 %seen) {
entry:
  %start = call i64 @now()
  br label %spin

spin:
  %value = load atomic i64, ptr %word monotonic, align 8
  %changed = icmp ne i64 %value, %seen
  br i1 %changed, label %done, label %relax

relax:
  call void @relax()
  %time = call i64 @now()
  %spent = sub i64 %time, %start
  %patient = icmp ult i64 %spent, $SPIN_NANOSECONDS
  br i1 %patient, label %spin, label %announce

announce:  ; With the fence in @wake: either we see the change, or its maker sees that we are asleep.
  %asleep.at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %latest = load atomic i64, ptr %word seq_cst, align 8
  %just.changed = icmp ne i64 %latest, %seen
  br i1 %just.changed, label %retract, label %sleep

retract:
  %asleep = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %unnoticed = icmp ne i64 %asleep, 0
  br i1 %unnoticed, label %done, label %sleep

sleep:
  %lock.at = getelementptr %Seat, ptr %seat, i32 0, i32 3
  %lock = load ptr, ptr %lock.at
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %done

done:
  ret void
}

define internal void @wake(ptr %seat) {
entry:
  fence seq_cst
  %asleep.at = getelementptr %Seat, ptr %seat, i32 0, i32 2
  %seems = load atomic i64, ptr %asleep.at monotonic, align 8
  %seems.awake = icmp eq i64 %seems, 0
  br i1 %seems.awake, label %done, label %clear

clear:
  %asleep = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %done, label %release

release:
  %lock.at = getelementptr %Seat, ptr %seat, i32 0, i32 3
  %lock = load ptr, ptr %lock.at
  %core = call i32 @core()
  %waker = add i32 %core, 1
  %waker.at = getelementptr %Seat, ptr %seat, i32 0, i32 5
  store atomic i32 %waker, ptr %waker.at monotonic, align 4
  call void @PyThread_release_lock(ptr %lock)
  br label %done

done:
  ret void
}

; Seat i wakes 4i + 1 to 4i + 4, so that nobody makes more than four system calls.
define internal void @wake_children(i64 %me, i64 %threads) {
entry:
  %base = shl i64 %me, 2
  %first = add i64 %base, 1
  %limit = add i64 %base, 5
  %end = call i64 @llvm.umin.i64(i64 %limit, i64 %threads)
  br label %loop

loop:
  %child = phi i64 [ %first, %entry ], [ %next, %body ]
  %more = icmp ult i64 %child, %end
  br i1 %more, label %body, label %done

body:
  %seat = getelementptr %Seat, ptr @seats, i64 %child
  call void @wake(ptr %seat)
  %next = add i64 %child, 1
  br label %loop

done:
  ret void
}

define internal i64 @now() {
  %seconds.at = alloca i64, i64 2
  %fraction.at = getelementptr i64, ptr %seconds.at, i64 1
  call i32 @clock_gettime(i32 $MONOTONIC_CLOCK, ptr %seconds.at)
  %seconds = load i64, ptr %seconds.at
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}
