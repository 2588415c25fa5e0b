; In place of linux.ll, for systems that do not let a thread choose its core.

define internal i32 @core() {
  ret i32 -1
}

define internal void @leave_core(i32 %core) {
  ret void
}
