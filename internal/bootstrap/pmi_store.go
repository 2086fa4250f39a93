package bootstrap

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"
)

const (
	// A value is stored in fragments that Slurm can read at once. Each starts with a letter that marks whether it is the last.
	maxFragmentSize             = 450
	lastFragment, moreFragments = "w", "m"
	// FinalizeTimeout bounds Store.Close when the launcher does not respond.
	FinalizeTimeout = 10 * time.Second
)

// pmiStore is the Store of a PMI-1 launcher.
type pmiStore struct {
	client    *pmiClient
	name      string // PMI's kvsname
	inBarrier atomic.Bool
}

func (s *pmiStore) Put(ctx context.Context, key string, value []byte) error {
	for prefix := moreFragments; prefix != lastFragment; key += "-more" {
		fragment := value[:min(len(value), maxFragmentSize)]
		value = value[len(fragment):]
		if len(value) == 0 {
			prefix = lastFragment
		}
		text := prefix + base64.RawURLEncoding.EncodeToString(fragment)
		if _, err := s.client.call(ctx, "put_result", "put", "kvsname", s.name, "key", key, "value", text); err != nil {
			return err
		}
	}
	return nil
}

func (s *pmiStore) Barrier(ctx context.Context) error {
	s.inBarrier.Store(true)
	if _, err := s.client.call(ctx, "barrier_out", "barrier_in"); err != nil {
		return err
	}
	s.inBarrier.Store(false)
	return nil
}

func (s *pmiStore) Get(ctx context.Context, _ int, key string) (value []byte, err error) {
	for more := true; more; key += "-more" {
		reply, err := s.client.call(ctx, "get_result", "get", "kvsname", s.name, "key", key)
		if err != nil {
			return nil, err
		}
		var text string
		text, more = strings.CutPrefix(reply["value"], moreFragments)
		if !more {
			text = strings.TrimPrefix(text, lastFragment)
		}
		value, err = base64.RawURLEncoding.AppendDecode(value, []byte(text))
		if err := cmp.Or(err, checkAddressSize(value)); err != nil {
			return nil, err
		}
	}
	return value, nil
}

func (s *pmiStore) Close() (err error) {
	// No request can follow an abandoned barrier, whose reply may never arrive.
	if !s.inBarrier.Load() {
		ctx, cancel := context.WithTimeout(context.Background(), FinalizeTimeout)
		defer cancel()
		if _, err = s.client.call(ctx, "finalize_ack", "finalize"); err != nil {
			err = fmt.Errorf("leave the job: %w", err)
		}
	}
	return errors.Join(err, s.client.socket.Close())
}
