#define OPTEXT_WIDTH 4
#define OPTEXT_AVERAGE average_baseline
#include "cpu/average_kernel.h"
