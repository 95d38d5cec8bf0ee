package pyext

import (
	"math"
	"runtime/debug"
	"sync"

	"github.com/dustin/go-humanize"

	"executorch_go/fault"
	"executorch_go/internal/planner/memory"
	"executorch_go/internal/system"
	"executorch_go/internal/system/onednn"
)

// plannerList keeps the memory planners of a program's plans behind one handle.
type plannerList struct {
	mutex    sync.Mutex
	planners []*memory.Planner
}

func (l *plannerList) add(planner *memory.Planner) (number int) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.planners = append(l.planners, planner)
	return len(l.planners) - 1
}

func (l *plannerList) get(number int) *memory.Planner {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.planners[number]
}

// NewPlannerList makes an empty list, to which each request for a plan adds its memory planner.
func (api) NewPlannerList(into handle) { into.hold(&plannerList{}) }

type memoryMessage struct {
	// Planner is its number in the list.
	Planner int `json:"planner"`
	// Largest is the plan's own schedule for the largest inputs.
	Largest    memory.Schedule `json:"largest"`
	HeldBytes  int64           `json:"held_bytes"`
	Weights    memory.Weights  `json:"weights"`
	IsExact    bool            `json:"is_exact"`
	ShapesVary bool            `json:"shapes_vary"`
}

type fitRequest struct {
	Planner int `json:"planner"`
	// Shapes is nil for the largest inputs.
	Shapes  [][]int64 `json:"shapes" py:"Sequence[Sequence[int]] | None"`
	Threads int       `json:"threads"`
	Limit   int64     `json:"limit"`
	// IsFrugal asks to save memory even where the limit has room.
	IsFrugal bool `json:"is_frugal"`
}

// FitMemory schedules a call within a limit, or as near to it as can be.
func (api) FitMemory(planners *plannerList, request fitRequest) memory.Schedule {
	planner := planners.get(request.Planner)
	limit := request.Limit
	if request.IsFrugal {
		limit = min(limit, planner.FrugalLimit(request.Shapes, request.Threads))
	}
	fitted := planner.Fit(request.Shapes, request.Threads, limit)
	// Memory is then short, and Go would keep what the search has freed for minutes.
	if fitted.Steps != nil {
		debug.FreeOSMemory()
	}
	return fitted
}

// MemoryRoom says how much more memory the process can have.
func (api) MemoryRoom(weightBytes int64) system.Room { return system.RoomNow(weightBytes) }

// ResidentSize is the process's.
func (api) ResidentSize() system.Resident { return system.ResidentSize() }

// FindOneDNN looks into torch's library, whose mapping has that start.
func (api) FindOneDNN(path []byte, start uintptr) (onednn.Controls, error) {
	return onednn.Find(string(path), start)
}

// ParseBytes reads a size such as "2GiB" or "500 MB".
func (api) ParseBytes(text string) (uint64, error) {
	bytes, err := humanize.ParseBytes(text)
	if err != nil || bytes > math.MaxInt64 {
		return 0, fault.InvalidArgument.Errorf(`%s is no size such as "2GiB"`, system.Quote(text))
	}
	return bytes, nil
}
