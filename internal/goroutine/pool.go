package goroutine

import "sync"

// maxIdleCount bounds the stacks that a Pool keeps after a burst.
const maxIdleCount = 128

// Pool reuses goroutines, since a new one takes microseconds to grow its stack. It is safe for concurrent use, and its zero
// value is ready.
type Pool struct {
	mu sync.Mutex
	// idle has the channel on which each idle goroutine waits for its next function.
	idle     []chan func()
	isClosed bool
}

// Go calls f on another goroutine. It does not wait, and works after Close too.
func (p *Pool) Go(f func()) {
	p.mu.Lock()
	last := len(p.idle) - 1
	if last < 0 {
		p.mu.Unlock()
		go p.run(f)
		return
	}
	next := p.idle[last]
	p.idle = p.idle[:last]
	p.mu.Unlock()
	next <- f
}

func (p *Pool) run(first func()) {
	next := make(chan func(), 1)
	next <- first
	for f := range next {
		f()
		if !p.addIdle(next) {
			return
		}
	}
}

func (p *Pool) addIdle(next chan func()) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.isClosed || len(p.idle) == maxIdleCount {
		return false
	}
	p.idle = append(p.idle, next)
	return true
}

// Close has each goroutine exit once it is idle. It does not wait.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, next := range p.idle {
		close(next)
	}
	p.idle, p.isClosed = nil, true
}
