// Stands in for libnvidia-ml.so.1: a healthy card that is nearly full, and one with ECC errors.
#include <stdio.h>

int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 2, 0; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = 13000, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* card) { return *card = index + 1, 0; }
int nvmlDeviceGetMemoryInfo(long card, unsigned long long* bytes) {
  return bytes[0] = 80ULL << 30, bytes[1] = card == 1 ? 1 << 16 : bytes[0], 0;
}
int nvmlDeviceGetUUID(long card, char* text, unsigned size) {
  return snprintf(text, size, "GPU-%ld", card), 0;
}
int nvmlDeviceGetTotalEccErrors(long card, int kind, int span, unsigned long long* count) {
  return *count = card == 2 && kind == 1 && span == 0 ? 3 : 0, 0;
}
