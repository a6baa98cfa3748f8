// What follows a kernel on the host: a handler for XLA's foreign function interface.
#include "xla/ffi/api/c_api.h"

// Calls the kernel with the data of each buffer, cast to the type of its parameter.
template <class... Pointers> static void call(void (*kernel)(Pointers...), void** buffers) {
  // Braces evaluate their arguments in order, and parentheses need not.
  struct InOrder {
    InOrder(void (*kernel)(Pointers...), Pointers... pointers) { kernel(pointers...); }
  };
  InOrder{kernel, (Pointers)((XLA_FFI_Buffer*)*buffers++)->data...};
}

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  // XLA first calls a handler only to ask which version of the interface it was built for.
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, 0, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return 0;
  }
  // The kernel takes its inputs, and then its results.
  void* buffers[BUFFERS];
  for (int k = 0; k < frame->args.size; k++) buffers[k] = frame->args.args[k];
  for (int k = 0; k < frame->rets.size; k++) buffers[frame->args.size + k] = frame->rets.rets[k];
  call(run, buffers);
#ifdef LANES
  XLA_FFI_Error_Create_Args error = {
    XLA_FFI_Error_Create_Args_STRUCT_SIZE, 0, "its threads wait at different places", XLA_FFI_Error_Code_INTERNAL
  };
  if (team.would_hang) return frame->api->XLA_FFI_Error_Create(&error);
#endif
  return 0;
}
