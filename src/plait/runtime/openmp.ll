; Fills the seats of pool.ll with the threads of an OpenMP team. openmp.py finds these functions.

@parallel = external global ptr       ; GOMP_parallel, or null while the pool's own workers are used
@thread_number = external global ptr  ; omp_get_thread_num
@in_parallel = external global ptr    ; omp_in_parallel

; The ranges of seats that stay empty, as in a team that is smaller than expected, go to the other threads.
define internal void @work_in_region(ptr %parallel, i64 %work, i64 %threads) {
entry:
  %in.parallel = load ptr, ptr @in_parallel
  %inside = call i32 %in.parallel()
  %nested = icmp ne i32 %inside, 0
  %short = icmp ult i64 %work, $REGION_COST
  %needless = or i1 %nested, %short
  br i1 %needless, label %alone, label %together

together:  ; 0 asks for the whole team: libgomp ends the threads that a smaller region leaves out.
  %argument = inttoptr i64 %threads to ptr
  call void %parallel(ptr @member, ptr %argument, i32 0, i32 0)
  ret void

alone:
  call void @work(i64 0, i64 %threads, i1 true)
  ret void
}

; The thread is only borrowed, and goes back in the floating-point mode that it came in.
define internal void @member(ptr %argument) {
entry:
  %threads = ptrtoint ptr %argument to i64
  %thread.number = load ptr, ptr @thread_number
  %number = call i32 %thread.number()
  %me = zext i32 %number to i64
  %seated = icmp ult i64 %me, %threads
  br i1 %seated, label %work, label %done

work:
  %mode = call i64 @float_mode()
  call void @work(i64 %me, i64 %threads, i1 true)
  call void @adopt_float_mode(i64 %mode)
  br label %done

done:
  ret void
}
