// The C++ that saves Python's time on each call: for tuned modules, and for `gemmsmith.use`. Python decides once for
// each kind of call, and this code carries the decision out.
//
// One build serves them all. It needs no CUDA header, so the CPU runs the very code that a GPU does.

#include "hook.h"
#ifndef WITHOUT_PYTHON  // `use` works where Python's headers are not installed
#include "module.h"
#endif
