// Marks code that both the host and a CUDA device run.
#pragma once

#ifdef __CUDACC__
#define FLASHGCG_METHOD __host__ __device__
#else
#define FLASHGCG_METHOD
#endif

#define FLASHGCG_SHARED static FLASHGCG_METHOD inline
