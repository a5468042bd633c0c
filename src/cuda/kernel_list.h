/* Every kernel that is built, one to a line. CMakeLists.txt reads this file too, and has the same
 * rules for names as launch.h. The including file defines the families that it wants. */
#ifndef UTILITY
#define UTILITY(...)
#endif
#ifndef HOPPER
#define HOPPER(...)
#endif

/* UTILITY(source file) */
UTILITY(reference)
UTILITY(repack)
UTILITY(summarise)

/* HOPPER(Q and K width, V width, tile rows, tile keys, scores). Lean kernels apply bounds and
 * boolean masks. General ones also add a bias or ALiBi, cap scores, and take any scale. */
HOPPER(64, 64, 128, 128, lean)
HOPPER(64, 64, 192, 128, lean)
HOPPER(96, 96, 128, 128, lean)
HOPPER(128, 128, 128, 128, lean)
HOPPER(128, 128, 128, 160, lean)
HOPPER(192, 128, 128, 128, lean)
HOPPER(192, 192, 128, 96, lean)
HOPPER(256, 256, 128, 64, lean)
HOPPER(64, 64, 128, 128, general)
HOPPER(128, 128, 128, 128, general)
HOPPER(256, 256, 128, 64, general)

#undef UTILITY
#undef HOPPER
