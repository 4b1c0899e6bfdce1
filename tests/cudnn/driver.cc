// As much of libcuda.so.1 as cuDNN needs in order to build plans. It compiles its kernels itself,
// and then only wants to hear that they were loaded. The build points every function of the driver
// at one of these.
extern "C" {

int hand_out_a_handle(void** handle) {
  static char anything;
  *handle = &anything;
  return 0;
}

int succeed() { return 0; }

int answer_as_a_stub() { return 34; }
}
