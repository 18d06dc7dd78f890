/* The header of version 0.1.0, without its comments. Frozen: see ../../README.md. */
#ifndef TRINE_EXPORT_H
#define TRINE_EXPORT_H

#ifdef __GNUC__
#define TRINE_API __attribute__((visibility("default")))
#else
#define TRINE_API
#endif

#endif
