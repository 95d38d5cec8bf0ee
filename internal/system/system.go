// Package system knows the machine: its processor, its memory and its terminal. It is the lowest floor, with the
// packages inside it.
package system
