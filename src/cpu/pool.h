/* Runs tasks on the caller's threads, or else on the library's own. */
#pragma once

#include "core/device.h"

/* How many threads so many multiply-adds, cut into `items`, are worth waking. */
int32_t rapt_threads_for(double work, int64_t items, const Device *device);

void rapt_run_tasks(const Resources *resources, int32_t count, rapt_task task, void *argument);

/* Starts the library's threads ahead of their first use. */
void rapt_start_threads(int32_t count);
