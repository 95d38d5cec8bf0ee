package lower

import (
	"maps"

	"executorch_go/internal/planner/ir"
	"executorch_go/internal/planner/ops"
)

// instructions builds those from start up to end, turning their jumps into branches and loops.
func (b *builder) instructions(start, end int) error {
	for next := start; next < end; {
		b.position = next
		c := &b.calls[next]
		var err error
		if loop := b.flow.loopAt(next, end); loop != nil {
			err = b.loop(loop)
			next = loop.end
		} else if c.kind == callJump {
			next, err = b.branch(end)
		} else if err = b.call(c); err != nil {
			err = atInstruction(next, b.method.Instructions[next].Operator, err)
		} else {
			next++
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// side is one way through a branch.
type side struct {
	start, end int
	region     *ir.Region
	// changed holds the variables that it set.
	changed map[int]*ir.Value
}

// sidesOf reads a forward jump. If what it skips ends in a jump that is always taken, that one skips the other side.
func (b *builder) sidesOf(jump int) (then, otherwise *side) {
	target := b.calls[jump].target
	then = &side{start: jump + 1, end: target}
	otherwise = &side{start: target, end: target}
	if last := &b.calls[target-1]; target-1 > jump && last.kind == callJump && last.target >= target && b.isFalse(last.args[0]) {
		then.end = target - 1
		otherwise.end = last.target
	}
	return then, otherwise
}

func (b *builder) isFalse(index int) bool {
	return b.usages[index].role == roleLiteral && b.method.Values[index].Literal == false
}

// branch builds the jump at the current position, and returns the position after all that it spans.
func (b *builder) branch(limit int) (int, error) {
	jump := b.position
	if b.calls[jump].target <= jump {
		return 0, errTangledJumps
	}
	then, otherwise := b.sidesOf(jump)
	end := otherwise.end
	if end > limit {
		return 0, errTangledJumps
	}
	b.keepStorage(end)
	b.calls[jump].eachRead(b.method, b.noteMention)
	node := b.add(ir.If, b.read(b.calls[jump].args[0]))
	outer := b.region

	sides := []*side{then, otherwise}
	changed := map[int]*ir.Value{}
	for _, side := range sides {
		mark := b.mark()
		side.region = node.AddRegion()
		b.region = side.region
		if err := b.instructions(side.start, side.end); err != nil {
			return 0, err
		}
		side.changed = b.undo(mark)
		maps.Copy(changed, side.changed)
	}

	var merged []int
	for _, index := range sortedKeys(changed) {
		if b.outlives(index, end) {
			merged = append(merged, index)
		}
	}
	b.position = jump
	for _, side := range sides {
		b.yieldFrom(side, merged)
	}
	b.region = outer
	for position, index := range merged {
		result := b.graph.AddResult(node, b.declared(index))
		b.inherit(index, result, then.region.Last().Args()[position], otherwise.region.Last().Args()[position])
		b.set(index, result)
	}
	return end, nil
}

// yieldFrom ends one side of a branch with the values that it leaves in some variables.
func (b *builder) yieldFrom(side *side, indices []int) {
	mark := b.mark()
	for index, value := range side.changed {
		b.set(index, value)
	}
	b.region = side.region
	b.add(ir.Yield, b.readAll(indices, 0)...)
	b.undo(mark)
}

// outlives reports whether a variable that a branch or a loop sets may be read after its end.
func (b *builder) outlives(index, end int) bool {
	return b.current[index] != nil || b.usages[index].lastRead >= end
}

func (b *builder) loop(loop *span) error {
	b.keepStorage(loop.end)
	jump := loop.end - 1
	node := b.add(ir.Loop)
	node.Instruction = jump
	node.Limit = b.passLimit(loop.start)
	outer, mark := b.region, b.mark()
	b.region = node.AddRegion()

	carried := b.carry(node, loop)
	if err := b.instructions(loop.start, jump); err != nil {
		return err
	}
	b.position = jump
	b.calls[jump].eachRead(b.method, b.noteMention)
	stop := b.read(b.calls[jump].args[0])
	changed := b.undo(mark)
	// What the loop sets for the first time is carried too if it is read afterwards.
	for _, index := range sortedKeys(changed) {
		if b.current[index] == nil && b.outlives(index, loop.end) {
			b.graph.AddCarried(node, b.graph.Literal(nil), b.declared(index))
			carried = append(carried, index)
		}
	}
	yield := b.add(ir.Yield)
	for _, index := range carried {
		yield.AddArg(changed[index])
	}
	yield.AddArg(stop)

	b.region = outer
	for _, index := range carried {
		result := b.graph.AddResult(node, b.declared(index))
		b.inherit(index, result, changed[index])
		b.set(index, result)
	}
	return nil
}

// carry makes each variable that is set both before and in a loop a carried value, and lists those variables.
func (b *builder) carry(node *ir.Node, loop *span) []int {
	// A variable maps to false if the loop only writes to it in place.
	redefined := map[int]bool{}
	for position := loop.start; position < loop.end; position++ {
		c := &b.calls[position]
		for _, written := range c.writes {
			if _, seen := redefined[c.args[written]]; !seen {
				redefined[c.args[written]] = false
			}
		}
		for _, index := range c.results {
			redefined[index] = true
		}
		if c.kind == callAppend {
			redefined[b.stacks[position]] = true
		}
	}
	var indices []int
	for _, index := range sortedKeys(redefined) {
		first := b.current[index]
		if first == nil {
			continue
		}
		carried := b.graph.AddCarried(node, first, b.declared(index))
		if !redefined[index] {
			b.inherit(index, carried, first)
		}
		b.set(index, carried)
		indices = append(indices, index)
	}
	return indices
}

// passLimit bounds a loop. Every loop of the exporter's begins by selecting a row of what it walks.
func (b *builder) passLimit(start int) int64 {
	first := &b.calls[start]
	if first.operator != ops.Select || len(first.args) == 0 {
		return sizeSlack
	}
	switch rows := b.declared(first.args[0]); {
	case rows == nil || len(rows.Sizes) == 0:
		return sizeSlack
	case rows.Unbounded:
		return MaxLoopPasses
	default:
		return min(max(rows.Sizes[0], 1), MaxLoopPasses)
	}
}
