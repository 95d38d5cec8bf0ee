// Package startup undoes what starting Go does to the process that hosts it: package syscall raises the
// soft limit on open files.
package startup
