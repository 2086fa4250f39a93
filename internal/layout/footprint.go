package layout

import (
	"math"

	"github.com/weft/weft/internal/raw"
)

// A Footprint contains the addresses that a layout selects: run bytes at each position of the dimensions from start.
// It is exact for a strided layout. For a list it is the whole extent.
type Footprint struct {
	start, run uint64
	// dims has strides in bytes, none negative. The first has one position and the stride 0.
	dims []Dim
}

// GetFootprint takes memory for which l is valid, and of which it selects an element.
func (l *Layout) GetFootprint(memory []byte, unit int) Footprint {
	e := (&View{Layout: l, Unit: unit, Size: len(memory)}).getExtent()
	f := Footprint{uint64(raw.Address(memory[e.lowest*unit:])), uint64((e.highest - e.lowest + 1) * unit), []Dim{{Count: 1}}}
	if l.kind == strided {
		f.run = uint64(l.blockLen * unit)
		for _, d := range l.getDims() {
			f.dims = append(f.dims, Dim{d.Count, abs(d.Stride) * unit})
		}
	}
	return f
}

// IsDisjointFrom reports whether two footprints are known to share no address, in a time that does not depend on their counts.
// They share none if their residues lie in separate intervals for some modulus, as opposite faces do for an array's row length.
func (f *Footprint) IsDisjointFrom(other *Footprint) bool {
	for _, a := range f.dims {
		for _, b := range other.dims {
			modulus := uint64(computeGCD(a.Stride, b.Stride))
			if modulus == 0 {
				modulus = math.MaxInt64 // This compares the extents.
			}
			distance := (other.start%modulus + modulus - f.start%modulus) % modulus
			if f.measureResidues(modulus) <= distance && other.measureResidues(modulus) <= modulus-distance {
				return true
			}
		}
	}
	return false
}

// measureResidues returns the length of an interval from that of f.start on which contains all residues of f.
func (f *Footprint) measureResidues(modulus uint64) uint64 {
	length := f.run
	for _, d := range f.dims {
		length += uint64(d.Count-1) * (uint64(d.Stride) % modulus)
	}
	return length
}

func computeGCD(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// CountRuns returns the number of runs that a Cursor finds in l, which selects an element.
func (l *Layout) CountRuns() (count int) {
	switch l.kind {
	case whole:
		return 1
	case vector:
		for _, s := range l.getSpans() {
			count += min(s.Len, 1)
		}
		return count
	default:
		return l.count / l.blockLen
	}
}
