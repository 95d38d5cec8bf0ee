package system

import (
	"io/fs"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Room is how much more memory the process can have.
type Room struct {
	// Limit is the share that a call takes by default.
	Limit int64 `json:"limit"`
	// Most is all that there is, with swap.
	Most int64 `json:"most"`
	// Free is all that there is without swap. Mapped weights that the system holds count as free.
	Free int64 `json:"free"`
}

// unlimited stands for what the system does not tell.
const unlimited = math.MaxInt64 / 4

// RoomNow leaves space for mapped weights, which the system counts as free but would have to read again at each step.
func RoomNow(weightBytes int64) Room {
	free, swap := available()
	return Room{Limit: (free - min(weightBytes, free/2)) / 4 * 3, Most: free + swap, Free: free}
}

// Resident is the process's size in memory, as a system monitor shows it: with its libraries and mapped files.
type Resident struct {
	Now  int64 `json:"now"`
	Peak int64 `json:"peak"`
}

const kibibyte = 1024

// residentOnLinux takes the root of the file system.
func residentOnLinux(root fs.FS) Resident {
	status := numbersIn(root, "proc/self/status")
	return Resident{Now: status["VmRSS:"] * kibibyte, Peak: status["VmHWM:"] * kibibyte}
}

// availableOnLinux takes the root of the file system.
func availableOnLinux(root fs.FS) (free, swap int64) {
	meminfo := numbersIn(root, "proc/meminfo")
	free, swap = unlimited, meminfo["SwapFree:"]*kibibyte
	if known, isKnown := meminfo["MemAvailable:"]; isKnown {
		free = known * kibibyte
	}
	groups, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(groups)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		switch {
		case len(fields) < 3:
		case fields[1] == "":
			free = min(free, version2.room(root, fields[2]))
			swap = min(swap, version2Swap.room(root, fields[2]))
		case slices.Contains(strings.Split(fields[1], ","), "memory"):
			free = min(free, version1.room(root, fields[2]))
			swap = min(swap, max(0, version1WithSwap.room(root, fields[2])-free))
		}
	}
	return free, swap
}

// controller names the files of one version of control groups.
type controller struct {
	mount, usage string
	// limits all count. A group that passes a "high" one is not killed, but is throttled until it barely moves.
	limits []string
	// cached names the counters of the page cache, which is given up before a limit is enforced.
	cached []string
}

var (
	version1 = controller{
		mount:  "sys/fs/cgroup/memory",
		limits: []string{"memory.limit_in_bytes"},
		usage:  "memory.usage_in_bytes",
		cached: []string{"total_active_file", "total_inactive_file"},
	}
	version2 = controller{
		mount:  "sys/fs/cgroup",
		limits: []string{"memory.max", "memory.high"},
		usage:  "memory.current",
		cached: []string{"active_file", "inactive_file"},
	}
	version1WithSwap = controller{
		mount:  version1.mount,
		limits: []string{"memory.memsw.limit_in_bytes"},
		usage:  "memory.memsw.usage_in_bytes",
		cached: version1.cached,
	}
	version2Swap = controller{
		mount:  version2.mount,
		limits: []string{"memory.swap.max", "memory.swap.high"},
		usage:  "memory.swap.current",
	}
)

// room is the least that a group or any above it has left. A container may see its own group only as the top one.
func (c controller) room(root fs.FS, group string) int64 {
	room := int64(unlimited)
	for group = path.Join("/", group); ; group = path.Dir(group) {
		read := func(name string) map[string]int64 { return numbersIn(root, path.Join(c.mount, group, name)) }
		limit := int64(unlimited)
		for _, name := range c.limits {
			if bytes, isSet := read(name)[""]; isSet {
				limit = min(limit, bytes)
			}
		}
		if limit < unlimited {
			used, counters := read(c.usage)[""], read("memory.stat")
			for _, name := range c.cached {
				used -= counters[name]
			}
			room = min(room, max(0, limit-used))
		}
		if group == "/" {
			return room
		}
	}
}

// numbersIn reads lines of a name and a number. A number alone has the name "".
func numbersIn(root fs.FS, name string) map[string]int64 {
	text, _ := fs.ReadFile(root, name)
	numbers := map[string]int64{}
	for line := range strings.Lines(string(text)) {
		fields := strings.Fields(line)
		if len(fields) == 1 {
			fields = []string{"", fields[0]}
		}
		if len(fields) < 2 {
			continue
		}
		if number, err := strconv.ParseInt(fields[1], 10, 64); err == nil {
			numbers[fields[0]] = number
		}
	}
	return numbers
}
