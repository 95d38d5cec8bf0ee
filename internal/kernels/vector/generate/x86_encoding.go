package main

import (
	"fmt"
	"log"
	"regexp"
)

var standIn = regexp.MustCompile(`VPDPWSSD +Z(\d+), Z(\d+), Z(\d+)`)

// encodeDots writes each VDPBF16PS as its bytes, beside its form for GNU as: EVEX.512.F3.0F38.W0 52 /r.
func encodeDots(assembly string) string {
	return standIn.ReplaceAllStringFunc(assembly, func(line string) string {
		var b, a, sum uint32
		if _, err := fmt.Sscanf(line, "VPDPWSSD Z%d, Z%d, Z%d", &b, &a, &sum); err != nil {
			log.Fatal(err)
		}
		// The prefix holds the high bits of the registers' numbers inverted.
		inverted := func(register, bit uint32) uint32 { return ^register >> bit & 1 }
		first := inverted(sum, 3)<<7 | inverted(b, 4)<<6 | inverted(b, 3)<<5 | inverted(sum, 4)<<4 | 0b10
		second := ^a&15<<3 | 0b110
		third := 0b10<<5 | inverted(a, 4)<<3
		operands := 0b11<<6 | sum&7<<3 | b&7
		prefix := 0x62 | first<<8 | second<<16 | third<<24
		return fmt.Sprintf("LONG $0x%08x; WORD $0x%02x52 // vdpbf16ps %%zmm%d, %%zmm%d, %%zmm%d", prefix, operands, b, a, sum)
	})
}
