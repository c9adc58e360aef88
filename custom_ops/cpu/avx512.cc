#if defined(__x86_64__)
#define OPTEXT_WIDTH 16
#define OPTEXT_TARGET "avx512f,avx512bw,avx512dq,avx512vl,f16c"
#define OPTEXT_RUN run_avx512
#include "cpu/kernels.h"
#endif
