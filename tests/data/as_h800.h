// Included before a kernel, this makes GPU 0 pass for an H800. GPUs 1 to 3 pass for the other cards below.
#pragma once
#include <cuda_runtime.h>
#include <string.h>

static cudaError_t pretended_properties(cudaDeviceProp* card, int device) {
  const char* names[] = {"NVIDIA H800", "NVIDIA H20-3e", "NVIDIA GH200 480GB", "NVIDIA H100 with slow float64"};
  strcpy(card->name, names[device]);
  return cudaSuccess;
}

static cudaError_t pretended_attribute(int* value, cudaDeviceAttr attribute, int device) {
  if (attribute != cudaDevAttrSingleToDoublePrecisionPerfRatio) return cudaDeviceGetAttribute(value, attribute, device);
  *value = device == 3 ? 64 : 2;
  return cudaSuccess;
}

#undef cudaGetDeviceProperties
#define cudaGetDeviceProperties pretended_properties
#define cudaDeviceGetAttribute pretended_attribute
