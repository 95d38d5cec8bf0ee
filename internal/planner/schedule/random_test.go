package schedule_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"executorch_go/internal/fixtures"
	"executorch_go/internal/fixtures/methods"
	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/lower"
	"executorch_go/internal/planner/ops"
	"executorch_go/internal/planner/schedule"
	"executorch_go/program"
)

// These tests run random methods on tensors of one number. By the file's meaning, every instruction copies.
// A plan shares memory instead, and must give the same outputs and leave the same state.

const (
	opAdd              = "aten::add.out"
	opClone            = "aten::clone.out"
	opTranspose        = "aten::t_copy.out"
	opOnes             = "aten::ones.out"
	opIncrement        = "aten::add_.Scalar"
	opForeignIncrement = "custom::add_.Scalar"
	opIsEven           = "aten::_local_scalar_dense"
)

type generator struct {
	methods.Builder
	chance  *rand.Rand
	buffers []int
}

func (g *generator) pick(visible []int) int { return visible[g.chance.IntN(len(visible))] }

// block appends some instructions, and returns the tensors that may be read after them.
func (g *generator) block(visible []int, depth int) []int {
	visible = slices.Clone(visible)
	for range 1 + g.chance.IntN(6) {
		a, b := g.pick(visible), g.pick(visible)
		switch choice := g.chance.IntN(10); {
		case choice < 2:
			visible = append(visible, g.Call(opAdd, g.Tensor(1, 1), a, b))
		case choice < 4:
			visible = append(visible, g.Call([]string{opClone, opTranspose}[choice%2], g.Tensor(1, 1), a))
		case choice == 4:
			visible = append(visible, g.Call(opOnes, g.Tensor(1, 1), g.Ints(1, 1)))
		case choice == 5 || depth == 0:
			g.Instruction([]string{opIncrement, opForeignIncrement}[g.chance.IntN(2)], a, g.Int(1), g.Int(1), a)
		case choice == 6:
			g.Assign(g.pick(g.buffers), g.Call(opClone, g.Tensor(1, 1), a))
		case choice == 7:
			visible = append(visible, g.branch(visible, depth-1))
		default:
			carry := g.Tensor(1, 1)
			g.Assign(carry, a)
			visible = append(visible, carry)
			g.Repeat(3, func(int) { g.Assign(carry, g.pick(g.block(visible, depth-1))) })
		}
	}
	return visible
}

func (g *generator) branch(visible []int, depth int) int {
	result := g.Tensor(1, 1)
	side := func() { g.Move(result, g.pick(g.block(visible, depth))) }
	g.Cond(g.Scalar(opIsEven, g.Bool(false), g.pick(visible)), side, side)
	return result
}

func randomMethod(seed uint64) *program.Method {
	g := generator{chance: rand.New(rand.NewPCG(seed, 0))}
	g.buffers = []int{g.Buffer("a", 1, 1), g.Buffer("b", 1, 1)}
	weight := g.Weight("w", 1, 1)
	visible := g.block(append([]int{weight, g.Input(g.Tensor(1, 1))}, g.buffers...), 2)
	for _, index := range visible[4:] {
		g.Outputs = append(g.Outputs, index, g.pick(visible[4:]))
	}
	return &g.Method
}

const firstWeight, firstInput = 100, 7

// interpret runs the instructions, and returns the outputs. The first two values are the buffers.
func interpret(method *program.Method, buffers []int64) []int64 {
	numbers := make([]int64, len(method.Values))
	for index, value := range method.Values {
		numbers[index], _ = value.Literal.(int64)
	}
	copy(numbers, []int64{buffers[0], buffers[1], firstWeight, firstInput})
	for position := 0; position < len(method.Instructions); position++ {
		instruction := method.Instructions[position]
		args := instruction.Args
		last := args[len(args)-1]
		switch {
		case instruction.Call == program.CallJumpFalse && numbers[last] == 0:
			position = instruction.Target - 1
		case instruction.Call == program.CallJumpFalse:
		case instruction.Operator == "aten::copy_":
			numbers[last] = numbers[args[1]]
		default:
			numbers[last] = compute(instruction.Operator, numbers[args[0]], numbers[args[1]])
		}
	}
	copy(buffers, numbers)
	var outputs []int64
	for _, index := range method.Outputs {
		outputs = append(outputs, numbers[index])
	}
	return outputs
}

func compute(operator string, first, second int64) int64 {
	truth := map[bool]int64{true: 1}
	switch operator {
	case opAdd, opIncrement, opForeignIncrement, "executorch_prim::add.Scalar":
		return first + second
	case "executorch_prim::eq.Scalar":
		// A loop inside another goes on counting where it stopped.
		return truth[first%second == 0]
	case opIsEven:
		return truth[first%2 == 0]
	case opOnes:
		return 1
	default:
		return first
	}
}

// runSteps keeps each tensor behind a pointer, which views and moves share.
func runSteps(steps []schedule.Step, slots []*int64) {
	for position := 0; position < len(steps); position++ {
		step := steps[position]
		first := slots[step.Args[0]]
		switch {
		case step.Kind == schedule.Jump && *first == 0:
			position = step.Target - 1
			continue
		case step.Kind == schedule.Jump:
		case step.Kind == ir.Commit:
			for target := range len(step.Args) / 2 {
				*slots[step.Args[target]] = *slots[step.Args[len(step.Args)/2+target]]
			}
		case step.Kind == schedule.Move || step.Kind == ir.Dense || step.Node.IsView():
			slots[step.Results[0]] = first
		case ops.Lookup(step.Node.Operator).InPlace:
			*first++
		default:
			slots[step.Results[0]] = new(compute(step.Node.Operator, *first, *slots[step.Args[min(1, len(step.Args)-1)]]))
		}
		for _, slot := range step.Free {
			slots[slot] = nil
		}
	}
}

func checkPlan(t *testing.T, method *program.Method, plan *schedule.Plan) {
	want := []int64{10, 20}
	kept := []int64{10, 20, firstWeight, firstInput}
	table := make([]*int64, len(plan.Slots))
	for slot, held := range plan.Slots {
		if number, _ := held.Value.Literal.(int64); held.Value.Origin == ir.Literal {
			table[slot] = &number
		} else if held.Value.Kept != nil {
			table[slot] = &kept[held.Value.Kept.Index]
		}
	}
	runSteps(plan.Setup, table)
	for range 2 {
		slots := slices.Clone(table)
		runSteps(plan.Steps, slots)
		var outputs []int64
		for _, slot := range plan.Outputs {
			outputs = append(outputs, *slots[slot])
			*slots[slot] = -1 // as a caller may
		}
		expected := interpret(method, want)
		if !slices.Equal(outputs, expected) || !slices.Equal(kept, append(want, firstWeight, firstInput)) {
			t.Fatalf("got %v and kept %v, want %v and buffers %v:\n%s", outputs, kept, expected, want, plan.Print())
		}
	}
}

func TestPlansOfRandomMethodsKeepTheirMeaning(t *testing.T) {
	for seed := range uint64(3000) {
		method := randomMethod(seed)
		checkStages(t, method, lower.Options{})
		checkPlan(t, method, fixtures.Must(schedule.Method(method, schedule.Options{Plain: true})))
		checkPlan(t, method, fixtures.Must(schedule.Method(method, schedule.Options{})))
	}
}
