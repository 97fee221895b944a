// Compiles the functions between the two macros for an instruction set.
#pragma once

#define CIGE_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define CIGE_TARGET_BEGIN(features) \
  CIGE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CIGE_TARGET_END CIGE_PRAGMA(clang attribute pop)
#else
#define CIGE_TARGET_BEGIN(features) CIGE_PRAGMA(GCC push_options) CIGE_PRAGMA(GCC target(features))
#define CIGE_TARGET_END CIGE_PRAGMA(GCC pop_options)
#endif
