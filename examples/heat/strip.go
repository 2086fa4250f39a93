package main

import "math"

const (
	diffusion = 0.2 // the fraction of a difference that flows in one step; above 0.25 is unstable
	coilPower = 0.6 // degrees that the coil adds in one step
)

// A strip is some rows of the plate, in degrees above ambient. Rows -1 and rows are its halo:
// copies of the neighboring strips' boundary rows or, at the plate's edge, the ambient temperature.
type strip struct {
	rows, columns int
	current, next []float64 // with the halo
	heating       []float64 // without
}

// newStrip returns rows [first, end) of a cold plate of size x size cells.
func newStrip(size, first, end int) *strip {
	rows := end - first
	s := &strip{
		rows: rows, columns: size,
		current: make([]float64, (rows+2)*size),
		next:    make([]float64, (rows+2)*size),
		heating: make([]float64, rows*size),
	}
	position := func(i int) float64 { return float64(2*i+1)/float64(size) - 1 }
	for i := range s.heating {
		s.heating[i] = coilPower * coilDensity(position(i%size), position(first+i/size))
	}
	return s
}

// coilDensity is 1 on the middle of a spiral wire and fades to 0 beside it, for x and y from -1 to 1.
func coilDensity(x, y float64) float64 {
	const pitch, width, innermost, outermost = 0.26, 0.018, 0.07, 0.8
	x += pitch / 4 // centers the asymmetric spiral
	radius := math.Hypot(x, y)
	offWire := math.Remainder(radius-pitch*math.Atan2(y, x)/(2*math.Pi), pitch)
	if wire := radius - offWire; wire < innermost || wire > outermost {
		return 0
	}
	return math.Exp(-offWire * offWire / (2 * width * width))
}

func (s *strip) row(i int) []float64 { return s.current[(i+1)*s.columns:][:s.columns] }

// cells returns the rows without the halo.
func (s *strip) cells() []float64 { return s.current[s.columns:][:s.rows*s.columns] }

// compute calculates the next temperature of rows [first, end), by the five-point stencil.
func (s *strip) compute(first, end int) {
	for i := first; i < end; i++ {
		here := s.row(i)
		above, below := s.row(i - 1)[:len(here)], s.row(i + 1)[:len(here)]
		heating, next := s.heating[i*s.columns:][:len(here)], s.next[(i+1)*s.columns:][:len(here)]
		left := 0.0
		for j, center := range here {
			right := 0.0
			if j+1 < len(here) {
				right = here[j+1]
			}
			next[j] = center + diffusion*(above[j]+below[j]+left+right-4*center) + heating[j]
			left = center
		}
	}
}

// commit makes the computed temperatures the current ones.
func (s *strip) commit() { s.current, s.next = s.next, s.current }
