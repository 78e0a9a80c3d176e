/* The model $source, compiled by scons-tinygrad. Every build writes this file anew.
 *
 *     ${x}_model *model = ${x}_open(0);
 *     if (!model || ${x}_$first(model, &inputs, &outputs)) puts(${x}_error());
 *     ${x}_close(model);
 */
#ifndef $guard
#define $guard

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

$constants

/* If one of these is undefined when you link, the library is not the one that this header was written for. */
$link_names

/* Each pointer is to $memory, in row-major order. No output may overlap anything else. */
$structs

/* One thread at a time may use an instance. Instances share nothing but the weights. */
typedef struct ${x}_model ${x}_model;

/* Gives NULL on failure. $threads. */
${x}_model *${x}_open(int threads);

/* One step, which allocates nothing. Gives 0 on success. A step that is refused leaves the state as it was. */
$steps

/* Runs the test vectors on this machine, and leaves the state as it was. Gives 0 if they pass. */
int ${x}_self_test(${x}_model *model);

/* $reset */
void ${x}_reset(${x}_model *model);

void ${x}_close(${x}_model *model);

/* This thread's last failure, with its cause and its remedy. */
const char *${x}_error(void);

$functions

#ifdef __cplusplus
}
#endif

#endif
