#include "call/huge_pages.h"

#include <stdint.h>
#ifndef _WIN32
#include <sys/mman.h>
#endif

void advise_huge_pages(void *start, size_t bytes) {
#ifdef MADV_HUGEPAGE
  const size_t page = (size_t)1 << 21, skipped = page - (uintptr_t)start % page;
  if (bytes >= 2 * page)
    madvise((char *)start + skipped, (bytes - skipped) / page * page, MADV_HUGEPAGE);
#else
  (void)start, (void)bytes;
#endif
}
