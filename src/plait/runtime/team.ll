; The launcher's side of threads: how many a call and each of its loops get, and who holds the GIL.

; Made for each call, so that `workers` holds still while set_num_threads changes it.
%Team = type {
  ptr,  ; 0 run
  i64,  ; 1 workers
  ptr,  ; 2 this thread's Python state if the GIL has been released, else null
  i64   ; 3 whether an exception is waiting to be raised
}

; These belong to threads.py.
@workers = external global i64    ; how many threads may work on a kernel, the caller included
@most = external global i64       ; the same, whatever @team_size says
@team_size = external global ptr  ; gives the number of PyTorch's threads; null without PyTorch
@ready = external global i64      ; how many threads can work without calling @grow
@parallel = external global ptr   ; not null if they are OpenMP's, which are always ready
@callers = external global i64    ; Python threads that are in a plan without the GIL
@share = external global ptr      ; runs a loop on several threads; null until they are first needed
@grow = external global i8        ; a Python function
@review = external global i8      ; another, which is called while @modules has the key @watched
@modules = external global i8
@watched = external global ptr

declare ptr @PyDict_GetItem(ptr, ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyLong_FromSsize_t(i64)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)

; Brings @workers up to date, with the GIL held. Returns false if that has raised an exception.
define internal i1 @count_workers() {
entry:
  %watched = load ptr, ptr @watched
  %module = call ptr @PyDict_GetItem(ptr @modules, ptr %watched)
  %absent = icmp eq ptr %module, null
  br i1 %absent, label %look, label %review

review:
  %result = call ptr @PyObject_CallNoArgs(ptr @review)
  call void @Py_DecRef(ptr %result)
  %failed = icmp eq ptr %result, null
  br i1 %failed, label %fail, label %look

look:
  %team.size = load ptr, ptr @team_size
  %unknown = icmp eq ptr %team.size, null
  br i1 %unknown, label %done, label %ask

ask:
  %size = call i32 %team.size()
  %wide = zext i32 %size to i64
  %most = load i64, ptr @most
  %workers = call i64 @llvm.umin.i64(i64 %wide, i64 %most)
  store atomic i64 %workers, ptr @workers monotonic, align 8
  br label %done

done:
  ret i1 true

fail:
  ret i1 false
}

; Team.run. It decides how many threads a loop is worth; @share deals the iterations out to them.
define internal void @run(ptr %team, ptr %task, ptr %context, i64 %count, i64 %cost) {
entry:
  %empty = icmp sle i64 %count, 0
  br i1 %empty, label %done, label %weigh

weigh:
  %work = call i64 @llvm.umul.fix.sat.i64(i64 %count, i64 %cost, i32 0)
  %worth = udiv i64 %work, $THREAD_COST
  %light = icmp ult i64 %worth, 2
  br i1 %light, label %alone, label %heavy

heavy:  ; Broadcasting can make much work of few elements, so the GIL may still be held.
  call void @release_gil(ptr %team)
  %workers.at = getelementptr %Team, ptr %team, i32 0, i32 1
  %workers = load i64, ptr %workers.at
  %useful = call i64 @llvm.umin.i64(i64 %worth, i64 %count)
  %wanted = call i64 @llvm.umin.i64(i64 %useful, i64 %workers)
  %ready = call i64 @threads_ready()
  %enough = icmp ule i64 %wanted, %ready
  br i1 %enough, label %deal, label %recruit

recruit:
  call void @call_grow(ptr %team, i64 %wanted)
  br label %deal

deal:
  %present = call i64 @threads_ready()
  %threads = call i64 @llvm.umin.i64(i64 %wanted, i64 %present)
  %one = icmp ult i64 %threads, 2
  br i1 %one, label %alone, label %together

together:
  %share = load ptr, ptr @share
  call void %share(ptr %task, ptr %context, i64 %count, i64 %work, i64 %threads, i64 %workers)
  br label %done

alone:
  call void %task(ptr %context, i64 0, i64 %count, i64 0)
  br label %done

done:
  ret void
}

define internal i64 @threads_ready() {
  %parallel = load atomic ptr, ptr @parallel acquire, align 8
  %own = load atomic i64, ptr @ready acquire, align 8
  %borrowed = icmp ne ptr %parallel, null
  %ready = select i1 %borrowed, i64 $MOST_THREADS, i64 %own
  ret i64 %ready
}

; Calls Python from inside a kernel. An exception, such as Ctrl-C, is raised when the plan has ended.
define internal void @call_grow(ptr %team, i64 %wanted) {
entry:
  %state.at = getelementptr %Team, ptr %team, i32 0, i32 2
  %raised.at = getelementptr %Team, ptr %team, i32 0, i32 3
  %raised = load i64, ptr %raised.at
  %well = icmp eq i64 %raised, 0
  br i1 %well, label %call, label %done

call:
  %state = load ptr, ptr %state.at
  call void @PyEval_RestoreThread(ptr %state)
  %argument = call ptr @PyLong_FromSsize_t(i64 %wanted)  ; So small an int is never allocated.
  %result = call ptr @PyObject_CallOneArg(ptr @grow, ptr %argument)
  call void @Py_DecRef(ptr %argument)
  call void @Py_DecRef(ptr %result)
  %failed = icmp eq ptr %result, null
  %flag = zext i1 %failed to i64
  store i64 %flag, ptr %raised.at
  call ptr @PyEval_SaveThread()
  br label %done

done:
  ret void
}

define internal void @release_gil(ptr %team) {
entry:
  %state.at = getelementptr %Team, ptr %team, i32 0, i32 2
  %state = load ptr, ptr %state.at
  %held = icmp eq ptr %state, null
  br i1 %held, label %release, label %done

release:
  %saved = call ptr @PyEval_SaveThread()
  store ptr %saved, ptr %state.at
  atomicrmw add ptr @callers, i64 1 monotonic
  br label %done

done:
  ret void
}

define internal void @retake_gil(ptr %state) {
  atomicrmw sub ptr @callers, i64 1 monotonic
  call void @PyEval_RestoreThread(ptr %state)
  ret void
}
