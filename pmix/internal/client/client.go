// Package client is a PMIx client. It binds the part of libpmix that weft uses, at run time and without cgo.
package client

import (
	"context"
	"errors"
	"fmt"

	"github.com/weft/weft/internal/bootstrap"
)

// session implements bootstrap.Store. No call of libpmix can be interrupted, so each runs on a goroutine that
// its caller may abandon.
type session struct {
	// lock is held from the start of a call until libpmix returns. It guards library.
	lock chan struct{}
	// library is nil unless the session is connected.
	library *library
}

var errDisconnected = errors.New("the PMIx session has ended")

// Connect connects to the server that the environment names. If the library with libraryName cannot be loaded, it
// tries the one that the launcher uses.
func Connect(ctx context.Context, libraryName string) (bootstrap.PMIxSession, error) {
	s := &session{lock: make(chan struct{}, 1)}
	result := bootstrap.PMIxSession{Store: s}
	err := s.run(ctx, func() (err error) {
		s.library, err = connectLibrary(libraryName)
		if err == nil {
			err = readPlacement(s.library, &result)
		}
		return err
	})
	if err != nil {
		return bootstrap.PMIxSession{}, errors.Join(err, s.Close())
	}
	return result, nil
}

func connectLibrary(name string) (*library, error) {
	l, err := loadLibrary(name)
	if err != nil {
		if path := findLauncherLibrary(); path != "" {
			l, err = loadLibrary(path)
		}
	}
	if err == nil {
		err = l.connect()
	}
	if err != nil {
		return nil, err
	}
	return l, nil
}

func readPlacement(l *library, s *bootstrap.PMIxSession) (err error) {
	s.Rank = int(l.self.rank)
	s.LocalSize, _ = getNumber[uint32](l, wildcardRank, keyLocalSize, typeUint32) // 0 stands for unknown
	s.LocalRank, err = getNumber[uint16](l, l.self.rank, keyLocalRank, typeUint16)
	if err != nil {
		s.LocalRank = -1
	}
	s.Size, err = getNumber[uint32](l, wildcardRank, keyJobSize, typeUint32)
	if err != nil {
		return fmt.Errorf("read the job's size: %w", err)
	}
	return nil
}

// run calls function with the lock held, and waits until it returns or ctx ends.
func (s *session) run(ctx context.Context, function func() error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case s.lock <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	result := make(chan error, 1)
	go func() {
		err := function()
		<-s.lock
		result <- err
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// runConnected is run for a function that needs the library.
func (s *session) runConnected(ctx context.Context, function func(*library) error) error {
	return s.run(ctx, func() error {
		if s.library == nil {
			return errDisconnected
		}
		return function(s.library)
	})
}

func (s *session) Put(ctx context.Context, key string, value []byte) error {
	value = append([]byte{}, value...) // The call may outlast its caller.
	return s.runConnected(ctx, func(l *library) error { return l.putBytes(key, value) })
}

func (s *session) Barrier(ctx context.Context) error {
	return s.runConnected(ctx, (*library).commitAndFence)
}

func (s *session) Get(ctx context.Context, rank int, key string) ([]byte, error) {
	var value []byte
	err := s.runConnected(ctx, func(l *library) (err error) {
		value, err = l.getBytes(uint32(rank), key)
		return err
	})
	if err != nil {
		return nil, err
	}
	return value, nil
}

// Close disconnects. If an abandoned call is still in progress, it returns at once, and disconnects after that.
func (s *session) Close() error {
	disconnect := func() error {
		l := s.library
		s.library = nil
		if l == nil {
			return nil
		}
		return l.disconnect()
	}
	if len(s.lock) > 0 {
		go s.run(context.Background(), disconnect) //nolint:errcheck // its caller has returned
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), bootstrap.FinalizeTimeout)
	defer cancel()
	if err := s.run(ctx, disconnect); err != nil {
		return fmt.Errorf("end the PMIx session: %w", err)
	}
	return nil
}
