package layout

// A grid is rows of count runs of run bytes. The first run is at offset, the
// runs of a row start stride bytes apart, and the rows pitch bytes apart.
// run, count and rows are positive.
type grid struct {
	offset, run   int
	count, stride int
	rows, pitch   int
}

func (g *grid) setRun(offset, run int) {
	g.offset, g.run, g.count, g.stride, g.rows, g.pitch = offset, run, 1, 0, 1, 0
}

func (g *grid) size() int { return g.run * g.count * g.rows }

// isWithin reports whether memory of length bytes holds all of g, whatever g's fields are.
func (g *grid) isWithin(length int) bool {
	if g.run <= 0 || g.count <= 0 || g.rows <= 0 || g.offset < 0 || g.offset > length-g.run {
		return false
	}
	if g.count == 1 && g.rows == 1 {
		return true
	}
	e := extent{g.offset, g.offset + g.run - 1}
	return e.extend(Dim{g.count, g.stride}) && e.extend(Dim{g.rows, g.pitch}) && e.isWithin(length)
}

// clip shrinks g to its longest prefix that is a grid of at most limit bytes.
func (g *grid) clip(limit int) {
	if g.run >= limit {
		g.setRun(g.offset, limit)
	} else if g.count > 1 || g.rows > 1 {
		runs := limit / g.run
		g.count = min(g.count, runs)
		g.rows = min(g.rows, runs/g.count)
	}
}

// splitRuns turns g's runs into rows of shorter runs. It keeps only a prefix of g.
func (g *grid) splitRuns(run int) {
	g.rows, g.pitch = g.count, g.stride
	if g.run%run != 0 {
		g.rows = 1
	}
	g.run, g.count, g.stride = run, g.run/run, run
}

// splitRow turns g's first row into shorter rows. It keeps only a prefix of g.
func (g *grid) splitRow(count int) {
	g.count, g.rows, g.pitch = count, g.count/count, count*g.stride
}

// matchShapes shrinks a and b to prefixes that have the same run, count and rows.
func matchShapes(a, b *grid) {
	if a.run > b.run {
		a.splitRuns(b.run)
	} else if b.run > a.run {
		b.splitRuns(a.run)
	}
	if a.count > b.count {
		a.splitRow(b.count)
	} else if b.count > a.count {
		b.splitRow(a.count)
	}
	a.rows = min(a.rows, b.rows)
	b.rows = a.rows
}

// swapAxes exchanges the roles of rows and runs, which changes only the order of the bytes.
func (g *grid) swapAxes() {
	g.count, g.stride, g.rows, g.pitch = g.rows, g.pitch, g.count, g.stride
}

// isTransposed reports whether consecutive runs lie in different cache lines, which the next row revisits.
func (g *grid) isTransposed() bool {
	const cacheLine = 64
	return g.rows > 1 && abs(g.stride) >= cacheLine && abs(g.pitch) < cacheLine
}

// isDisjoint reports whether g is known to have no byte twice: one of its axes steps over all that the other spans.
func (g *grid) isDisjoint() bool {
	inner, outer := Dim{g.count, abs(g.stride)}, Dim{g.rows, abs(g.pitch)}
	if outer.Count > 1 && outer.Stride < inner.Stride {
		inner, outer = outer, inner
	}
	return (inner.Count == 1 || inner.Stride >= g.run) && (outer.Count == 1 || outer.Stride >= (inner.Count-1)*inner.Stride+g.run)
}

// A direction says which way bytes move between memory and their packed form.
type direction bool

const (
	pack   direction = true
	unpack direction = false
)

// moveGrid moves g's bytes between memory and the start of packed, and may
// change g's order. It returns false if either is too short.
func moveGrid(dir direction, packed, memory []byte, g *grid) bool {
	if g.count == 1 && g.rows == 1 {
		return g.isWithin(len(memory)) && moveRun(dir, packed, memory[g.offset:][:g.run]) == g.run
	}
	var flat grid
	flat.run, flat.count, flat.stride, flat.rows, flat.pitch = g.run, g.count, g.run, g.rows, g.run*g.count
	if dir == pack {
		return copyGrid(packed, &flat, memory, g)
	}
	return copyGrid(memory, g, packed, &flat)
}
