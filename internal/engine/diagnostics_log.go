package engine

import (
	"context"
	"log/slog"
	"time"
)

// logQueue passes records to the user's logger on a goroutine of its own, so that a logger that is slow, or that calls weft,
// cannot block the engine.
type logQueue struct {
	handler slog.Handler
	queue   []slog.Record
	dropped int
	// written is nil unless records are being written, and is closed when they all have been.
	written chan struct{}
}

const maxQueuedRecords = 1024

// Log queues a record for the user's logger. The caller must not hold the engine lock.
func (e *Engine) Log(level slog.Level, message string, args ...any) {
	e.mu.lock()
	defer e.mu.unlock()
	e.LogLocked(level, message, args...)
}

// LogLocked is Log for a caller that holds the lock. It is for rare events only:
// its arguments are evaluated even if there is no logger.
func (e *Engine) LogLocked(level slog.Level, message string, args ...any) {
	logs := &e.diagnostics.logs
	if logs.handler == nil || e.shutdown.stopErr != nil {
		return
	}
	if len(logs.queue) == maxQueuedRecords {
		logs.dropped++
		return
	}
	record := slog.NewRecord(time.Now(), level, message, 0)
	record.Add(args...)
	logs.queue = append(logs.queue, record)
	if logs.written == nil {
		logs.written = make(chan struct{})
		go e.writeLogs()
	}
}

// waitForLogs waits, without the lock, until the logger has taken every record or ctx has ended.
func (e *Engine) waitForLogs(ctx context.Context) {
	e.mu.lock()
	written := e.diagnostics.logs.written
	e.mu.unlock()
	if written != nil {
		select {
		case <-written:
		case <-ctx.Done():
		}
	}
}

func (e *Engine) writeLogs() {
	for logs := &e.diagnostics.logs; ; {
		e.mu.lock()
		records, dropped := logs.queue, logs.dropped
		logs.queue, logs.dropped = nil, 0
		if len(records) == 0 {
			close(logs.written)
			logs.written = nil
		}
		e.mu.unlock()
		if len(records) == 0 {
			return
		}
		if dropped > 0 {
			records = append(records, slog.NewRecord(time.Now(), slog.LevelWarn, "records were dropped, as the logger is slow", 0))
			records[len(records)-1].Add("count", dropped)
		}
		for _, record := range records {
			if logs.handler.Enabled(context.Background(), record.Level) {
				_ = logs.handler.Handle(context.Background(), record) // as slog.Logger does
			}
		}
	}
}
