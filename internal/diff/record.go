package diff

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"executorch_go/fault"
)

// RecordKey is where a golden file's metadata has the record. Another form of record would get another key.
const RecordKey = "executorch_go_record_1"

// maxRecordBytes bounds the JSON. That of a 70B model's joint graph needs under a tenth of it.
const maxRecordBytes = 128 << 20

// Record reads all of a subject's tensors, and gives text that can later stand for it: JSON, gzipped, in base64.
func Record(work Work, subject *Subject) (string, error) {
	tensors := slices.Concat(subject.Weights, subject.Inputs)
	err := work.each(len(tensors), func(r *reader, number int) (err error) {
		tensors[number].Digest, err = r.digestOf(tensors[number])
		return err
	})
	if err != nil {
		return "", err
	}
	var packed bytes.Buffer
	zipper := gzip.NewWriter(&packed)
	err = errors.Join(json.NewEncoder(zipper).Encode(subject), zipper.Close())
	return base64.StdEncoding.EncodeToString(packed.Bytes()), err
}

// Recorded reads what Record gave.
func Recorded(text string) (*Subject, error) {
	unzipped, err := gzip.NewReader(base64.NewDecoder(base64.StdEncoding, strings.NewReader(text)))
	var plain []byte
	if err == nil {
		plain, err = io.ReadAll(io.LimitReader(unzipped, maxRecordBytes))
	}
	var subject *Subject
	if err == nil {
		subject, err = parseRecord(plain)
	}
	if err != nil {
		return nil, fault.InvalidExternalData.Errorf("its record is damaged: %w", err)
	}
	return subject, nil
}

func parseRecord(plain []byte) (*Subject, error) {
	var subject Subject
	if err := json.Unmarshal(plain, &subject); err != nil {
		return nil, err
	}
	tensors := slices.Concat(subject.Weights, subject.Inputs)
	if slices.Contains(tensors, nil) || slices.Contains(subject.Methods, nil) {
		return nil, errors.New("it has a null")
	}
	for _, t := range tensors {
		if err := t.checkRecorded(); err != nil {
			return nil, fmt.Errorf("tensor %.200q: %w", t.Name, err)
		}
	}
	for _, method := range subject.Methods {
		if err := method.Check(len(subject.Weights)); err != nil {
			return nil, err
		}
	}
	return &subject, nil
}

func (t *Tensor) checkRecorded() error {
	if t.Layout == nil {
		return nil
	}
	if err := t.Layout.Check(); err != nil {
		return err
	}
	if t.Digest != nil && int64(len(t.Digest.Sample)) != min(sampledElements, t.Layout.Count())*t.Layout.DType.Size() {
		return errors.New("its sample has another length")
	}
	return nil
}
