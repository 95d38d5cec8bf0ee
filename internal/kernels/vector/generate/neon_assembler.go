package main

import (
	"fmt"
	"log"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/mmcloughlin/avo/gotypes"
)

// register gets its number once its routine has ended. It is in use from its first line to its last.
type register struct {
	isVector            bool
	number, first, last int
}

func (r *register) String() string { return strconv.Itoa(r.number) }

func newGeneral() *register { return &register{first: -1} }
func newVector() *register  { return &register{isVector: true, first: -1} }

// Go keeps the other general registers for itself, and Apple one of them.
var generalRegisters = []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 19, 20, 21, 22, 23, 24, 25}

const vectorRegisters = 32

type line struct {
	format   string
	operands []any
	// Go's assembler writes labels, branches and loads of arguments. All else is in the syntax of GNU as.
	isGo          bool
	label, target string
}

// neonAssembler writes the instructions that Go's assembler lacks as encoded words, beside their mnemonics.
type neonAssembler struct {
	signature *gotypes.Signature
	// prologue fills the registers of the constants.
	prologue, body []line
	constants      map[uint32]vector

	// text has a %s for each of the mnemonics.
	text, stubs strings.Builder
	mnemonics   []string
}

func (a *neonAssembler) begin(name, signature string) {
	a.signature = must(gotypes.ParseSignature(signature))
	a.prologue, a.body, a.constants = nil, nil, map[uint32]vector{}
	fmt.Fprintf(&a.text, "\nTEXT ·%s(SB), NOSPLIT, $0-%d\n", name, a.signature.Bytes())
	fmt.Fprintf(&a.stubs, "\n//go:noescape\nfunc %s%s\n", name, strings.TrimPrefix(signature, "func"))
}

func (a *neonAssembler) emit(format string, operands ...any) {
	a.body = append(a.body, line{format: format, operands: operands})
}

func (a *neonAssembler) label(name string) {
	a.body = append(a.body, line{format: name + ":", isGo: true, label: name})
}

func (a *neonAssembler) branch(label, format string, operands ...any) {
	a.body = append(a.body, line{format: "\t" + format + " " + label, operands: operands, isGo: true, target: label})
}

func (a *neonAssembler) argument(name string) general {
	parameter, loaded, move := must(a.signature.Params().Lookup(name).Resolve()), newGeneral(), "MOVD"
	if parameter.Type.Name() == "bool" {
		move = "MOVBU"
	}
	a.body = append(a.body, line{format: "\t%s %s+%d(FP), R%v", operands: []any{move, name, parameter.Addr.Disp, loaded}, isGo: true})
	return loaded
}

func (a *neonAssembler) constant(pattern uint32) vector {
	if a.constants[pattern] == nil {
		word, filled := newGeneral(), newVector()
		a.prologue = append(a.prologue,
			line{format: "movz w%v, #%#x", operands: []any{word, pattern & 0xffff}},
			line{format: "movk w%v, #%#x, lsl #16", operands: []any{word, pattern >> 16}},
			line{format: "dup v%v.4s, w%v", operands: []any{filled, word}})
		a.constants[pattern] = neonVector{filled}
	}
	return a.constants[pattern]
}

func (a *neonAssembler) end() {
	lines := slices.Concat(a.prologue, a.body)
	allocate(lifetimes(lines))
	for _, each := range lines {
		text := fmt.Sprintf(each.format, each.operands...)
		if !each.isGo {
			a.mnemonics = append(a.mnemonics, text)
			text = "\tWORD $0x%s // " + text
		}
		a.text.WriteString(text + "\n")
	}
	a.text.WriteString("\tRET\n")
}

// lifetimes lists the registers in the order of their first lines. One that enters a loop lasts through it.
func lifetimes(lines []line) (registers []*register) {
	labels := map[string]int{}
	for position, each := range lines {
		labels[each.label] = position
		for _, operand := range each.operands {
			if r, isRegister := operand.(*register); isRegister {
				if r.first < 0 {
					r.first, registers = position, append(registers, r)
				}
				r.last = position
			}
		}
		if start, isLoop := labels[each.target]; isLoop && each.target != "" {
			for _, r := range registers {
				if r.first < start && r.last > start {
					r.last = position
				}
			}
		}
	}
	return registers
}

// allocate is a linear scan.
func allocate(registers []*register) {
	for position, r := range registers {
		candidates := slices.Clone(generalRegisters)
		if r.isVector {
			candidates = nil
			for number := range vectorRegisters {
				candidates = append(candidates, number)
			}
		}
		for _, earlier := range registers[:position] {
			if earlier.isVector == r.isVector && earlier.last >= r.first {
				candidates = slices.DeleteFunc(candidates, func(number int) bool { return number == earlier.number })
			}
		}
		if len(candidates) == 0 {
			log.Fatal("a routine needs too many registers")
		}
		r.number = candidates[0]
	}
}

var encoding = regexp.MustCompile(`encoding: \[0x(..),0x(..),0x(..),0x(..)]`)

// write has LLVM encode the instructions. A test compares that with GNU as.
func (a *neonAssembler) write(name string) {
	command := exec.Command("llvm-mc", "-triple=aarch64", "-mattr=+dotprod,+i8mm", "-show-encoding")
	command.Stdin = strings.NewReader(strings.Join(a.mnemonics, "\n"))
	output, err := command.CombinedOutput()
	if err != nil {
		log.Fatalf("%v: %.2000s", err, output)
	}
	var words []any
	for _, bytes := range encoding.FindAllStringSubmatch(string(output), -1) {
		words = append(words, bytes[4]+bytes[3]+bytes[2]+bytes[1])
	}
	const head = "// Code generated by generate. DO NOT EDIT.\n\n"
	writeFile(name+".s", head+"#include \"textflag.h\"\n"+fmt.Sprintf(a.text.String(), words...))
	writeGo(name+".go", head+"package vector\n"+a.stubs.String())
}
