package main

import (
	"cmp"
	"fmt"
	"go/types"
	"reflect"
	"slices"
	"strings"
)

const messagesHead = `# %s
# fmt: off
# ruff: noqa: E501, RUF012
"""A class for each Go type that crosses the border."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Raw

from executorch_go._layout import TensorLayout
from executorch_go._native.runtime import Message as Message
`

func (g *generator) messagesFile() string {
	return fmt.Sprintf(messagesHead, notice) + g.messages.String()
}

// annotation gives the Python type for a Go type's JSON, and writes any class that this needs. The prefix goes before
// the name of a class.
func (g *generator) annotation(t types.Type, prefix string) string {
	switch {
	case isHandle(t):
		return "Handle"
	case t.String() == "executorch_go/tensor.Layout":
		return "TensorLayout"
	case hasMethod(t, "MarshalText"):
		return "str"
	case hasMethod(t, "UnmarshalJSON") || types.IsInterface(t):
		return "Raw"
	}
	switch t := types.Unalias(t).(type) {
	case *types.Named:
		if _, isStruct := t.Underlying().(*types.Struct); isStruct || len(constantsOf(t)) > 0 {
			return prefix + g.class(t)
		}
		return g.annotation(t.Underlying(), prefix)
	case *types.Pointer:
		return g.annotation(t.Elem(), prefix) + " | None"
	case *types.Map:
		return "dict[" + g.annotation(t.Key(), prefix) + ", " + g.nonNil(t.Elem(), prefix) + "]"
	case *types.Slice:
		if t.String() == "[]byte" {
			return "bytes"
		}
		return "list[" + g.nonNil(t.Elem(), prefix) + "]"
	case *types.Basic:
		for info, name := range basicTypes {
			if t.Info()&info != 0 {
				return name
			}
		}
	}
	g.refuse("%s has no form in Python; use another type, or give the field a py tag", t)
	return ""
}

var basicTypes = map[types.BasicInfo]string{types.IsBoolean: "bool", types.IsInteger: "int", types.IsFloat: "float", types.IsString: "str"}

// nonNil is annotation where a pointer only saves copying: in a slice, in a map and in a reply.
func (g *generator) nonNil(t types.Type, prefix string) string {
	return strings.TrimSuffix(g.annotation(t, prefix), " | None")
}

func hasMethod(t types.Type, name string) bool {
	return types.NewMethodSet(types.NewPointer(t)).Lookup(nil, name) != nil
}

// constantsOf lists those that the type's own package declares.
func constantsOf(t *types.Named) (constants []*types.Const) {
	scope := t.Obj().Pkg().Scope()
	for _, name := range scope.Names() {
		if constant, ok := scope.Lookup(name).(*types.Const); ok && constant.Type() == t {
			constants = append(constants, constant)
		}
	}
	return constants
}

// class returns a type's name in Python. The first time, it writes its definition, after those that it needs.
func (g *generator) class(t *types.Named) string {
	object := t.Obj()
	own := strings.ToUpper(object.Name()[:1]) + strings.TrimSuffix(object.Name()[1:], "Message")
	name := cmp.Or(g.renamed[object], own)
	if first, isTaken := g.named[name]; isTaken {
		if first != object {
			g.refuse("%s and %s would both be %s; rename one, or name it in pyext.classes", first.Type(), t, name)
		}
		return name
	}
	g.named[name] = object

	g.unfinished[name] = true
	var definition string
	if fields, isStruct := t.Underlying().(*types.Struct); isStruct {
		definition = g.structClass(name, g.comment(object), fields)
	} else {
		definition = g.enumeration(name, t)
	}
	delete(g.unfinished, name)
	g.messages.WriteString("\n\n" + definition)
	return name
}

func (g *generator) enumeration(name string, t *types.Named) string {
	var values []string
	for _, constant := range constantsOf(t) {
		values = append(values, constant.Val().ExactString())
	}
	return fmt.Sprintf("%s%s = Literal[%s]\n", hashed("", g.comment(t.Obj())), name, strings.Join(values, ", "))
}

func (g *generator) structClass(name string, comment []string, fields *types.Struct) string {
	bases := "Message, frozen=True"
	// Python wants the fields with defaults last.
	var required, optional string
	for position, field := range slices.Collect(fields.Fields()) {
		tag := reflect.StructTag(fields.Tag(position))
		key, options, _ := strings.Cut(tag.Get("json"), ",")
		switch {
		case field.Embedded() && position == 0:
			bases = g.nonNil(field.Type(), "") + ", frozen=True, kw_only=True"
		case key == "-" || !field.Exported() && !field.Embedded():
		case key == "":
			g.refuse("%s.%s needs a json tag; only the first field can be embedded", name, field.Name())
		case strings.Contains(options, "omit"):
			annotation, value := g.omitted(field.Type(), tag.Get("py"))
			optional += g.fieldLines(field, key, annotation, " = "+value)
		case tag.Get("py") != "":
			required += g.fieldLines(field, key, tag.Get("py"), "")
		default:
			required += g.fieldLines(field, key, g.annotation(field.Type(), ""), "")
		}
	}
	return fmt.Sprintf("class %s(%s):\n%s%s%s", name, bases, docstring(comment), required, optional)
}

var zeroValues = map[string]string{"bool": "False", "int": "0", "float": "0.0", "str": `""`, "Raw": "Raw()"}

// omitted gives the annotation of a field that JSON may leave out, and the value that it then has.
func (g *generator) omitted(t types.Type, annotation string) (_, value string) {
	if annotation == "" {
		annotation = g.annotation(t, "")
	}
	// A default must be immutable, and the empty tuple costs nothing.
	if element, isSlice := strings.CutPrefix(annotation, "list["); isSlice && strings.HasSuffix(element, "]") {
		return "tuple[" + strings.TrimSuffix(element, "]") + ", ...]", "()"
	}
	switch {
	case zeroValues[annotation] != "":
		return annotation, zeroValues[annotation]
	case t.Underlying().String() == "string":
		return annotation, `""`
	case strings.HasPrefix(annotation, "dict["):
		return annotation, "{}"
	default:
		return strings.TrimSuffix(annotation, " | None") + " | None", "None"
	}
}

func (g *generator) fieldLines(field *types.Var, key, annotation, assignment string) string {
	// Python 3.10 does not resolve a quoted name inside tuple[...], so a recursive type is quoted whole.
	words := strings.FieldsFunc(annotation, func(r rune) bool { return strings.ContainsRune("[], |", r) })
	if slices.ContainsFunc(words, func(word string) bool { return g.unfinished[word] }) {
		annotation = `"` + annotation + `"`
	}
	return fmt.Sprintf("%s    %s: %s%s\n", hashed("    ", g.comment(field)), key, annotation, assignment)
}

// hashed writes lines as a Python comment.
func hashed(indent string, lines []string) (text string) {
	for _, line := range lines {
		text += strings.TrimRight(indent+"# "+line, " ") + "\n"
	}
	return text
}
