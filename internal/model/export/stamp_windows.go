package export

import "os"

func fileStatus(path string) ([]int64, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	return []int64{info.Size(), info.ModTime().UnixNano()}, nil
}
