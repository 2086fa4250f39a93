package main

import (
	"bytes"
	"image"
	"image/color"
	"image/png"
	"math"
	"os"
	"slices"
)

// palette runs from cold to hot, in increasing lightness.
var palette = [][3]float64{
	{4, 3, 18}, {40, 14, 84}, {104, 24, 112}, {170, 44, 96}, {222, 82, 56}, {248, 142, 20}, {250, 206, 64}, {255, 252, 214},
}

// writeImage draws the plate as a PNG, scaled to its hottest point.
func writeImage(path string, plate []float64, size int) error {
	hottest := max(slices.Max(plate), math.SmallestNonzeroFloat64)
	img := image.NewRGBA(image.Rect(0, 0, size, size))
	for i, temperature := range plate {
		img.SetRGBA(i%size, i/size, interpolateColor(temperature/hottest))
	}
	var encoded bytes.Buffer
	if err := png.Encode(&encoded, img); err != nil {
		return err
	}
	return os.WriteFile(path, encoded.Bytes(), 0o666)
}

// interpolateColor blends the two colors of palette that are nearest to a level from 0 to 1.
func interpolateColor(level float64) color.RGBA {
	position := level * float64(len(palette)-1)
	i := min(int(position), len(palette)-2)
	blend := func(channel int) uint8 {
		return uint8(palette[i][channel] + (position-float64(i))*(palette[i+1][channel]-palette[i][channel]))
	}
	return color.RGBA{R: blend(0), G: blend(1), B: blend(2), A: 255}
}
