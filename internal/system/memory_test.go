package system

import (
	"testing"
	"testing/fstest"
)

func TestTheTightestLimitCounts(t *testing.T) {
	const meminfo = "MemTotal: 90 kB\nMemAvailable: 50 kB\nSwapFree: 2 kB\n"
	cases := map[string]struct {
		files map[string]string
		free  int64
	}{
		"no group": {free: 50 * 1024},
		"version 2, with the limit on a parent": {free: 3500, files: map[string]string{
			"proc/self/cgroup":                 "0::/a/b\n",
			"sys/fs/cgroup/a/b/memory.max":     "max\n",
			"sys/fs/cgroup/a/b/memory.current": "10\n",
			"sys/fs/cgroup/a/memory.max":       "9000\n",
			"sys/fs/cgroup/a/memory.current":   "6000\n",
			"sys/fs/cgroup/a/memory.stat":      "anon 5500\nactive_file 200\ninactive_file 300\n",
		}},
		"version 2, throttled before its limit": {free: 3000, files: map[string]string{
			"proc/self/cgroup":             "0::/\n",
			"sys/fs/cgroup/memory.max":     "9000\n",
			"sys/fs/cgroup/memory.high":    "4000\n",
			"sys/fs/cgroup/memory.current": "1000\n",
		}},
		"version 2, limited before it is throttled": {free: 4000, files: map[string]string{
			"proc/self/cgroup":          "0::/\n",
			"sys/fs/cgroup/memory.max":  "4000\n",
			"sys/fs/cgroup/memory.high": "9000\n",
		}},
		"version 2, with only a parent throttled": {free: 700, files: map[string]string{
			"proc/self/cgroup":               "0::/a/b\n",
			"sys/fs/cgroup/a/b/memory.high":  "max\n",
			"sys/fs/cgroup/a/memory.max":     "max\n",
			"sys/fs/cgroup/a/memory.high":    "1000\n",
			"sys/fs/cgroup/a/memory.current": "500\n",
			"sys/fs/cgroup/a/memory.stat":    "inactive_file 200\n",
		}},
		"version 1, in a container that sees its group as the top": {free: 1100, files: map[string]string{
			"proc/self/cgroup":                           "3:cpu:/other\n2:blkio,memory:/docker/abc\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "2000\n",
			"sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
			"sys/fs/cgroup/memory/memory.stat":           "total_inactive_file 100\n",
		}},
		"version 1, with no limit": {free: 50 * 1024, files: map[string]string{
			"proc/self/cgroup":                           "2:memory:/\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
		}},
		"over the limit": {free: 0, files: map[string]string{
			"proc/self/cgroup":             "0::/\n",
			"sys/fs/cgroup/memory.max":     "10\n",
			"sys/fs/cgroup/memory.current": "20\n",
		}},
	}
	for name, c := range cases {
		root := fstest.MapFS{"proc/meminfo": {Data: []byte(meminfo)}}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if free, swap := availableOnLinux(root); free != c.free || swap != 2048 {
			t.Errorf("%s: %d are free, and %d of swap", name, free, swap)
		}
	}
}

func TestAGroupMayForbidSwap(t *testing.T) {
	root := fstest.MapFS{
		"proc/meminfo":                  {Data: []byte("MemAvailable: 50 kB\nSwapFree: 2 kB\n")},
		"proc/self/cgroup":              {Data: []byte("0::/\n")},
		"sys/fs/cgroup/memory.swap.max": {Data: []byte("0\n")},

		"sys/fs/cgroup/memory/memory.limit_in_bytes":       {Data: []byte("2000\n")},
		"sys/fs/cgroup/memory/memory.memsw.limit_in_bytes": {Data: []byte("2100\n")},
	}
	if _, swap := availableOnLinux(root); swap != 0 {
		t.Errorf("version 2 allows %d", swap)
	}
	root["sys/fs/cgroup/memory.swap.max"].Data = []byte("max\n")
	root["sys/fs/cgroup/memory.swap.high"] = &fstest.MapFile{Data: []byte("300\n")}
	if _, swap := availableOnLinux(root); swap != 300 {
		t.Errorf("version 2 allows %d before it throttles", swap)
	}
	root["proc/self/cgroup"].Data = []byte("2:memory:/\n")
	if _, swap := availableOnLinux(root); swap != 100 {
		t.Errorf("version 1 allows %d", swap)
	}
}

func TestThisSystemSaysWhatItHas(t *testing.T) {
	room, besideWeights := RoomNow(0), RoomNow(unlimited)
	if room.Limit <= 0 || room.Limit >= room.Most || room.Limit > 1<<50 || besideWeights.Limit >= room.Limit {
		t.Errorf("got %+v, and %+v beside weights", room, besideWeights)
	}
}

func TestTheResidentSize(t *testing.T) {
	status := fstest.MapFS{"proc/self/status": {Data: []byte("Name:\tpython\nVmHWM:\t    2048 kB\nVmRSS:\t    1024 kB\n")}}
	if got := residentOnLinux(status); got != (Resident{Now: 1 << 20, Peak: 2 << 20}) {
		t.Errorf("got %+v", got)
	}
	if own := ResidentSize(); own.Now < 1<<20 || own.Peak < own.Now {
		t.Errorf("this process has %+v", own)
	}
}
