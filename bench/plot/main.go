// Plot draws the charts that "compare publish" describes on its standard input,
// as SVG files in the directory that its argument names.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"image/color"
	"io"
	"math"
	"os"
	"path/filepath"
	"strconv"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

type chart struct {
	File, Title, Unit string
	Curves            []struct {
		Name   string
		Points plotter.XYs
	}
}

func main() {
	if err := run(os.Args[1:], os.Stdin); err != nil {
		fmt.Fprintln(os.Stderr, "plot:", err)
		os.Exit(1)
	}
}

func run(args []string, in io.Reader) error {
	if len(args) != 1 {
		return errors.New("usage: plot DIRECTORY < CHARTS")
	}
	var charts []chart
	if err := json.NewDecoder(in).Decode(&charts); err != nil {
		return err
	}
	plot.DefaultFont.Variant = "Sans"
	for _, c := range charts {
		if err := c.save(args[0]); err != nil {
			return fmt.Errorf("%s: %w", c.File, err)
		}
	}
	return nil
}

// styles distinguish the libraries in color and in grayscale. The palette is Okabe and Ito's.
var styles = map[string]struct {
	color  color.RGBA
	glyph  draw.GlyphDrawer
	width  vg.Length
	dashes []vg.Length
}{
	"weft":         {color.RGBA{213, 94, 0, 255}, draw.CircleGlyph{}, 2.5, nil},
	"Open MPI":     {color.RGBA{0, 114, 178, 255}, draw.SquareGlyph{}, 1, nil},
	"UCX":          {color.RGBA{0, 158, 115, 255}, draw.TriangleGlyph{}, 1, nil},
	"MPICH":        {color.RGBA{204, 121, 167, 255}, draw.CrossGlyph{}, 1, nil},
	"libfabric":    {color.RGBA{204, 121, 167, 255}, draw.CrossGlyph{}, 1, nil},
	"UCP":          {color.RGBA{80, 80, 80, 255}, draw.RingGlyph{}, 1, []vg.Length{4, 3}},
	"UCP two-copy": {color.RGBA{230, 159, 0, 255}, draw.PlusGlyph{}, 1, []vg.Length{4, 3}},
}

func (c chart) save(directory string) error {
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text = c.Title, "message size", c.Unit
	p.Title.Padding = 8
	p.X.Scale, p.X.Tick.Marker = plot.LogScale{}, plot.TickerFunc(sizeTicks)
	p.Y.Scale, p.Y.Tick.Marker = plot.LogScale{}, plot.TickerFunc(decadeTicks)
	// The curves rise to the right, and leave the corner below free.
	p.Legend.XOffs, p.Legend.YOffs, p.Legend.ThumbnailWidth, p.Legend.Padding = -10, 6, 30, 2
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{225}, color.Gray{225}
	p.Add(grid)
	for _, curve := range c.Curves {
		style, ok := styles[curve.Name]
		if !ok {
			return fmt.Errorf("no color for %q", curve.Name)
		}
		line, marks, err := plotter.NewLinePoints(curve.Points)
		if err != nil {
			return err
		}
		line.LineStyle = draw.LineStyle{Color: style.color, Width: style.width, Dashes: style.dashes}
		marks.GlyphStyle = draw.GlyphStyle{Color: style.color, Radius: 3, Shape: style.glyph}
		p.Add(line, marks)
		p.Legend.Add(curve.Name+"   ", line, marks) // a viewer's font may be wider
	}
	p.X.Min, p.X.Max, p.Y.Min, p.Y.Max = p.X.Min/1.3, p.X.Max*2, p.Y.Min/1.3, p.Y.Max*1.3
	return p.Save(20*vg.Centimeter, 12*vg.Centimeter, filepath.Join(directory, c.File))
}

// sizeTicks marks the powers of four.
func sizeTicks(low, high float64) (ticks []plot.Tick) {
	for power := 0; math.Ldexp(1, power) <= high; power += 2 {
		if size := math.Ldexp(1, power); size >= low {
			ticks = append(ticks, plot.Tick{Value: size, Label: fmt.Sprint(1<<(power%10), []string{" B", " KiB", " MiB", " GiB"}[power/10])})
		}
	}
	return ticks
}

// decadeTicks labels one and three times each power of ten, in plain digits.
func decadeTicks(low, high float64) (ticks []plot.Tick) {
	for power := int(math.Floor(math.Log10(low))); math.Pow10(power) <= high; power++ {
		for digit := 1; digit < 10; digit++ {
			tick := plot.Tick{Value: float64(digit) * math.Pow10(power)}
			if digit == 1 || digit == 3 {
				tick.Label = strconv.FormatFloat(tick.Value, 'f', max(0, -power), 64)
			}
			if low <= tick.Value && tick.Value <= high {
				ticks = append(ticks, tick)
			}
		}
	}
	return ticks
}
