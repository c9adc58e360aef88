#if defined(__x86_64__)
#define OPTEXT_WIDTH 8
#define OPTEXT_TARGET "avx2,f16c"
#define OPTEXT_RUN run_avx2
#include "cpu/kernels.h"
#endif
