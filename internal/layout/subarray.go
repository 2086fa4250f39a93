package layout

import "fmt"

// Subarray selects count[d] indexes from start[d] on in each dimension d of a row-major array.
func Subarray(shape, start, count []int) Layout {
	if len(start) != len(shape) || len(count) != len(shape) || len(shape) > MaxDims {
		return newMalformed(fmt.Errorf("the subarray's shape, start and count have %d, %d and %d dimensions, which must be equal and at most %d",
			len(shape), len(start), len(count), MaxDims))
	}
	var dims [MaxDims]Dim
	first, stride := 0, 1
	for d := len(shape) - 1; d >= 0; d-- {
		if start[d] < 0 || count[d] < 0 || shape[d] < start[d] || count[d] > shape[d]-start[d] {
			return newMalformed(fmt.Errorf("%d indexes from %d are out of range for dimension %d of the array, which has %d",
				count[d], start[d], d, shape[d]))
		}
		dims[d] = Dim{count[d], stride}
		first += start[d] * stride
		var ok bool
		stride, ok = multiply(stride, shape[d])
		if !ok {
			return newMalformed(errIndexOverflow)
		}
	}
	return newStrided(first, dims[:len(shape)])
}

// Faces returns the layers that a halo shift in direction along dim receives and sends, in an array with width ghost layers.
func Faces(shape []int, width, dim, direction int) (ghost, edge Layout) {
	if err := checkFaces(shape, width, dim, direction); err != nil {
		return newMalformed(err), newMalformed(err)
	}
	var startArray, countArray [MaxDims]int
	start, count := startArray[:len(shape)], countArray[:len(shape)]
	for d, size := range shape {
		start[d], count[d] = width, size-2*width
	}
	count[dim] = width
	ghostStart, edgeStart := 0, shape[dim]-2*width
	if direction < 0 {
		ghostStart, edgeStart = shape[dim]-width, width
	}
	start[dim] = ghostStart
	ghost = Subarray(shape, start, count)
	start[dim] = edgeStart
	return ghost, Subarray(shape, start, count)
}

func checkFaces(shape []int, width, dim, direction int) error {
	switch {
	case len(shape) > MaxDims:
		return fmt.Errorf("the array has %d dimensions, and the limit is %d", len(shape), MaxDims)
	case dim < 0 || dim >= len(shape):
		return fmt.Errorf("the face's dimension %d is out of range for an array of %d dimensions", dim, len(shape))
	case direction != 1 && direction != -1:
		return fmt.Errorf("the face's direction is %d, but must be 1 or -1", direction)
	case width < 0:
		return fmt.Errorf("the face's width %d is negative", width)
	case shape[dim]/3 < width:
		return fmt.Errorf("dimension %d of the array has %d layers, too few for a face of width %d between its ghost layers",
			dim, shape[dim], width)
	}
	for d, size := range shape {
		if size/2 < width {
			return fmt.Errorf("dimension %d of the array has %d layers, too few for %d ghost layers at each end", d, size, width)
		}
	}
	return nil
}
