extern "C" {
float fabsf(float) noexcept; double fabs(double) noexcept;
__attribute__((const)) float sqrtf(float) noexcept; __attribute__((const)) double sqrt(double) noexcept;  // errno would stop vectors
float floorf(float) noexcept; double floor(double) noexcept;
float ceilf(float) noexcept; double ceil(double) noexcept;
float fmaf(float, float, float) noexcept;
float fmodf(float, float) noexcept; double fmod(double, double) noexcept;
VECTOR_MATH float expf(float) noexcept; VECTOR_MATH double exp(double) noexcept;
VECTOR_MATH float expm1f(float) noexcept; VECTOR_MATH double expm1(double) noexcept;
VECTOR_MATH float logf(float) noexcept; VECTOR_MATH double log(double) noexcept;
VECTOR_MATH float log1pf(float) noexcept; VECTOR_MATH double log1p(double) noexcept;
VECTOR_MATH float tanhf(float) noexcept; VECTOR_MATH double tanh(double) noexcept;
VECTOR_MATH float sinf(float) noexcept; VECTOR_MATH double sin(double) noexcept;
VECTOR_MATH float cosf(float) noexcept; VECTOR_MATH double cos(double) noexcept;
VECTOR_MATH float atan2f(float, float) noexcept; VECTOR_MATH double atan2(double, double) noexcept;
VECTOR_MATH float powf(float, float) noexcept; VECTOR_MATH double pow(double, double) noexcept;
}

// optgen replaces this file only while it is unedited: b4be6d10462b881f
