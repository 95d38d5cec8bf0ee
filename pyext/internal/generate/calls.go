package main

import (
	"fmt"
	"go/types"
	"maps"
	"regexp"
	"slices"
	"strings"
)

const bindingsHead = `// %s

//go:build !generating

package pyext

import (
%s)
`

const callsHead = `# %s
# fmt: off
# ruff: noqa: E501
"""One function for each method of pyext.api. Each releases the GIL, and raises Error for any failure."""

import functools

from msgspec.json import decode

from executorch_go._native import messages
from executorch_go._native.runtime import Handle, call, encode
`

// cacheDirective marks a call whose first reply Python keeps.
const cacheDirective = "python:cache"

func (g *generator) bindingsFile() string {
	var imports strings.Builder
	for _, path := range slices.Sorted(maps.Keys(g.imports)) {
		fmt.Fprintf(&imports, "%q\n", path)
	}
	return fmt.Sprintf(bindingsHead, notice, &imports) + g.bindings.String()
}

func (g *generator) callsFile() string { return fmt.Sprintf(callsHead, notice) + g.calls.String() }

// argument is one parameter on its way from Python to a method.
type argument struct {
	// annotation is its type in Python, and sent is what Python passes to gopy.
	annotation, sent string
	// wireType is its type for gopy. The statements of decoding come first, and then received is passed to the method.
	wireType, decoding, received string
}

// argument takes the name that the parameter has in the binding.
func (g *generator) argument(parameter *types.Var, wire string) argument {
	name, t := snakeCase(parameter.Name()), parameter.Type()
	goType := types.TypeString(t, g.importing)
	basic, isBasic := t.(*types.Basic)
	_, isPointer := t.(*types.Pointer)
	switch {
	case isHandle(t):
		return argument{annotation: "Handle", sent: name + ".number", wireType: "int64", received: "handle(" + wire + ")"}
	case isPointer || types.IsInterface(t):
		g.imports["executorch_go/pyext/internal/handles"] = true
		received := fmt.Sprintf("handles.Get[%s](%s)", goType, wire)
		return argument{annotation: "Handle", sent: name + ".number", wireType: "int64", received: received}
	case isBasic && basic.Kind() != types.String:
		return argument{annotation: g.annotation(t, ""), sent: name, wireType: goType, received: wire}
	default:
		// Text too goes as JSON, since a C string would end at a NUL.
		return argument{
			annotation: g.annotation(t, "messages."),
			sent:       "encode(" + name + ")",
			wireType:   "string",
			decoding:   fmt.Sprintf("%sValue, err := decode[%s](%[1]s)\nif err != nil {\nreturn nil, err\n}\n", wire, goType),
			received:   wire + "Value",
		}
	}
}

func isHandle(t types.Type) bool { return t.String() == "executorch_go/pyext.handle" }

func (g *generator) importing(from *types.Package) string {
	if from == g.pyext.Types {
		return ""
	}
	g.imports[from.Path()] = true
	return from.Name()
}

// addCall writes the Go function that gopy binds for a method, and the Python function that calls that.
func (g *generator) addCall(method *types.Func) {
	var arguments []argument
	for parameter := range method.Signature().Params().Variables() {
		arguments = append(arguments, g.argument(parameter, fmt.Sprint("arg", len(arguments))))
	}
	var reply *types.Var
	canFail := false
	for result := range method.Signature().Results().Variables() {
		if result.Type().String() == "error" {
			canFail = true
		} else {
			reply = result
		}
	}
	g.writeBinding(method.Name(), arguments, reply != nil, canFail)
	g.writePythonFunction(method, arguments, reply)
}

func (g *generator) writeBinding(name string, arguments []argument, replies, canFail bool) {
	var parameters, received []string
	var body strings.Builder
	for position, a := range arguments {
		parameters = append(parameters, fmt.Sprintf("arg%d %s", position, a.wireType))
		received = append(received, a.received)
		body.WriteString(a.decoding)
	}
	call := fmt.Sprintf("api{}.%s(%s)", name, strings.Join(received, ", "))
	switch {
	case replies && canFail:
		body.WriteString("return " + call)
	case replies:
		body.WriteString("return " + call + ", nil")
	case canFail:
		body.WriteString("return nil, " + call)
	default:
		body.WriteString(call + "\nreturn nil, nil")
	}
	fmt.Fprintf(&g.bindings, "\nfunc %s(%s) (string, error) {\n", name, strings.Join(parameters, ", "))
	fmt.Fprintf(&g.bindings, "return answer(func() (any, error) {\n%s\n})\n}\n", &body)
}

func (g *generator) writePythonFunction(method *types.Func, arguments []argument, reply *types.Var) {
	parameters, sent := []string{}, []string{fmt.Sprintf(`"pyext_%s"`, method.Name())}
	for position, a := range arguments {
		parameters = append(parameters, snakeCase(method.Signature().Params().At(position).Name())+": "+a.annotation)
		sent = append(sent, a.sent)
	}
	returns, body := "None", "call("+strings.Join(sent, ", ")+")"
	if reply != nil {
		returns = g.nonNil(reply.Type(), "messages.")
		if reply.Name() == "orNil" {
			returns += " | None"
		}
		body = fmt.Sprintf("reply: %s = decode(%s, type=%[1]s)\n    return reply", returns, body)
	}
	g.calls.WriteString("\n\n")
	comment := g.comment(method)
	if position := slices.Index(comment, cacheDirective); position >= 0 {
		g.calls.WriteString("@functools.cache\n")
		// gofmt puts a blank line before a directive.
		comment = comment[:max(position-1, 0)]
	}
	fmt.Fprintf(&g.calls, "def %s(%s) -> %s:\n", snakeCase(method.Name()), strings.Join(parameters, ", "), returns)
	fmt.Fprintf(&g.calls, "%s    %s\n", docstring(comment), body)
}

var wordBreak = regexp.MustCompile(`([a-z])([A-Z])`)

func snakeCase(name string) string {
	return strings.ToLower(wordBreak.ReplaceAllString(name, "${1}_$2"))
}
