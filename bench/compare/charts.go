package main

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/weft/weft/bench/internal/sockets"
)

// A chart is what bench/plot draws: values against bytes.
type chart struct {
	File, Title, Unit string
	Curves            []curve
	transport         string
}

type curve struct {
	Name   string
	Points []point
}

// A point is a size in bytes and a value.
type point struct{ X, Y float64 }

// A plot is a benchmark that is drawn against size.
type plot struct {
	benchmark, quantity, unit string
	value                     func(bytes, nanoseconds float64) float64
}

var plots = []plot{
	{"pingpong", "latency", "µs, one way", func(_, nanoseconds float64) float64 { return nanoseconds / 1e3 }},
	{"stream", "bandwidth", "GB/s", func(bytes, nanoseconds float64) float64 { return bytes / nanoseconds }},
}

// buildCharts returns a chart of each plotted benchmark, in the placement that has the most points.
func (r report) buildCharts() (charts []chart) {
	for _, transport := range []string{shm, tcp} {
		for _, p := range plots {
			rows := slices.DeleteFunc(slices.Clone(r.Rows), func(r row) bool {
				return r.Transport != transport || r.Benchmark != p.benchmark
			})
			slices.SortFunc(rows, func(a, b row) int { return cmp.Compare(a.Bytes, b.Bytes) })
			var entries []entry
			for _, row := range rows {
				entries = append(entries, row.Entries...)
			}
			best := bestPlacement(entries)
			c := chart{
				File:  fmt.Sprintf("%s-%s.svg", p.quantity, transport),
				Title: fmt.Sprintf("%s: %s of %s, %s", sockets.Titles[transport], p.quantity, p.benchmark, best),
				Unit:  p.unit, transport: transport,
			}
			for _, row := range rows {
				for _, e := range row.Entries {
					if s := e.summarize(best); s.Runs > 0 {
						c.add(e.Name, point{float64(row.Bytes), p.value(float64(row.Bytes), s.Nanoseconds)})
					}
				}
			}
			if len(c.Curves) > 0 {
				charts = append(charts, c)
			}
		}
	}
	return charts
}

func (c *chart) add(name string, p point) {
	i := slices.IndexFunc(c.Curves, func(c curve) bool { return c.Name == name })
	if i < 0 {
		i, c.Curves = len(c.Curves), append(c.Curves, curve{Name: name})
	}
	c.Curves[i].Points = append(c.Curves[i].Points, p)
}
