#define OPTEXT_WIDTH 4
#define OPTEXT_RUN run_baseline
#include "cpu/kernels.h"
