#if defined(__x86_64__)
#define OPTEXT_WIDTH 8
#define OPTEXT_AVERAGE average_avx2
#include "cpu/average_kernel.h"
#endif
