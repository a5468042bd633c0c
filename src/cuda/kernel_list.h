/* Every kernel that is built, one to a line. CMakeLists.txt reads this file too, and has the same
 * rules for names as launch.h. The including file defines the macros. */

/* UTILITY(source file) */
UTILITY(reference)
