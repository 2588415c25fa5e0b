; Calls a kernel for the launcher, and notes when and on which thread. It needs no GIL.

%Record = type { ptr, ptr, i64, i64 }  ; kernel, thread, start, end

@records = external global [$RECORDS x %Record]  ; a ring
@count = external global i64                     ; of all records so far

declare i32 @clock_gettime(i32, ptr)
declare ptr @pthread_self()

define void @observe(ptr %kernel, ptr %buffers, ptr %sizes, ptr %workspace, ptr %team) {
  %start = call i64 @now()
  call void %kernel(ptr %buffers, ptr %sizes, ptr %workspace, ptr %team)
  %end = call i64 @now()
  %thread = call ptr @pthread_self()
  %number = atomicrmw add ptr @count, i64 1 monotonic
  %place = urem i64 %number, $RECORDS
  %kernel.at = getelementptr %Record, ptr @records, i64 %place, i32 0
  %thread.at = getelementptr %Record, ptr @records, i64 %place, i32 1
  %start.at = getelementptr %Record, ptr @records, i64 %place, i32 2
  %end.at = getelementptr %Record, ptr @records, i64 %place, i32 3
  store ptr %kernel, ptr %kernel.at
  store ptr %thread, ptr %thread.at
  store i64 %start, ptr %start.at
  store atomic i64 %end, ptr %end.at release, align 8  ; Until now, a reader sees it end before it starts.
  ret void
}

define internal i64 @now() {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 $CLOCK, ptr %time)
  %seconds = load i64, ptr %time
  %rest.at = getelementptr { i64, i64 }, ptr %time, i32 0, i32 1
  %rest = load i64, ptr %rest.at
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %rest
  ret i64 %nanoseconds
}
