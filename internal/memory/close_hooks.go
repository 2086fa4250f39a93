package memory

import "sync"

// closeHooks holds the functions that run before a segment closes.
type closeHooks struct {
	mu        sync.Mutex
	functions map[*func()]struct{}
	hasRun    bool
}

// AddCloseHook makes Close and CloseAndKeep call hook first, while peers can still read the segment's values. It returns
// the function that removes the hook, or nil if the segment is closed. A Close that has started may call a removed hook.
func (s *Segment) AddCloseHook(hook func()) (remove func()) {
	h := &s.closeHooks
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.hasRun {
		return nil
	}
	if h.functions == nil {
		h.functions = map[*func()]struct{}{}
	}
	h.functions[&hook] = struct{}{}
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.functions, &hook)
	}
}

func (h *closeHooks) run() {
	h.mu.Lock()
	functions := h.functions
	h.functions, h.hasRun = nil, true
	h.mu.Unlock()
	for hook := range functions {
		(*hook)()
	}
}
