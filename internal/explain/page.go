package explain

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/weft/weft/internal/observe"
)

//go:embed page.html
var pageText string

// maxRows bounds the rows of each chart. Beyond it, adjacent ranks share a row.
const maxRows = 64

// Job is the input of WritePage.
type Job struct {
	Command string
	// Failure is why the job failed, if it did.
	Failure string
	// Counters has nil for a rank that sent none.
	Counters []*observe.Counters
}

type page struct {
	Job
	MissingRanks, Bytes, Messages, Elapsed, Largest, Mapped string
	Labels                                                  []string
	Heat                                                    [][]cell
	Sizes, Waits, Transports, Collectives                   []bar
}

type cell struct {
	Title, Text string
	// Heat is 0 for no traffic, and otherwise from 5 to 100.
	Heat int
}

type bar struct {
	Label, Text string
	Percent     float64
}

// WritePage writes one HTML page that needs no other file and no script.
func WritePage(w io.Writer, job Job) error {
	p := page{Job: job}
	p.addTotals()
	p.addCollectives()
	ranksPerRow := (len(job.Counters) + maxRows - 1) / maxRows
	for first := 0; first < len(job.Counters); first += ranksPerRow {
		p.addRow(first, job.Counters[first:min(first+ranksPerRow, len(job.Counters))])
	}
	p.addHeatMap(ranksPerRow)
	return template.Must(template.New("page").Parse(pageText)).Execute(w, p)
}

func (p *page) addTotals() {
	var total observe.Traffic
	var missing []int
	byTransport := map[string]uint64{}
	longest := new(observe.Counters)
	for rank, c := range p.Counters {
		if c == nil {
			missing = append(missing, rank)
			continue
		}
		if c.Elapsed > longest.Elapsed {
			longest = c
		}
		for name, traffic := range c.ByTransport() {
			total.Add(&traffic)
			byTransport[name] += traffic.SentBytes
		}
	}
	p.Bytes = formatBytes(total.SentBytes)
	p.Messages = strconv.FormatUint(total.SentMessages(), 10)
	p.Elapsed = observe.RoundDuration(longest.Elapsed).String()
	if len(missing) > 0 {
		p.MissingRanks = observe.FormatRanks(missing)
	}
	mappedBytes := total.Mapped.WrittenBytes + total.Mapped.ReadBytes
	if total.Mapped.Operations > 0 {
		p.Mapped = fmt.Sprintf("%s in %d operations", formatBytes(mappedBytes), total.Mapped.Operations)
		byTransport["mapped memory"] = mappedBytes
	}
	for _, name := range slices.Sorted(maps.Keys(byTransport)) {
		share := computePercent(float64(byTransport[name]), float64(total.SentBytes+mappedBytes))
		p.Transports = append(p.Transports, bar{name, formatBytes(byTransport[name]), share})
	}
	p.addSizes(total.Sizes[:])
}

func (p *page) addCollectives() {
	totals, callCount := map[string]observe.CollectiveCount{}, uint64(0)
	for _, c := range p.Counters {
		if c == nil {
			continue
		}
		for name, count := range c.Collectives {
			count.AddTo(totals, name)
			callCount += count.Calls
		}
	}
	for _, name := range slices.Sorted(maps.Keys(totals)) {
		text := fmt.Sprintf("%s in %d calls", formatBytes(totals[name].Bytes), totals[name].Calls)
		p.Collectives = append(p.Collectives, bar{name, text, computePercent(float64(totals[name].Calls), float64(callCount))})
	}
}

func (p *page) addSizes(counts []uint64) {
	largest := slices.Max(counts)
	for class, count := range counts {
		if slices.Max(counts[:class+1]) == 0 || slices.Max(counts[class:]) == 0 {
			continue
		}
		label := "empty"
		if class > 0 {
			label = "from " + formatBytes(1<<(class-1))
		}
		p.Sizes = append(p.Sizes, bar{label, strconv.FormatUint(count, 10), computePercent(float64(count), float64(largest))})
	}
}

func (p *page) addRow(first int, ranks []*observe.Counters) {
	label := strconv.Itoa(first)
	if len(ranks) > 1 {
		label = fmt.Sprintf("%d–%d", first, first+len(ranks)-1)
	}
	var sum observe.Counters
	for _, c := range ranks {
		if c != nil {
			sum.Waited += c.Waited / time.Duration(len(ranks))
			sum.Elapsed += c.Elapsed / time.Duration(len(ranks))
		}
	}
	share := computePercent(sum.Waited.Seconds(), sum.Elapsed.Seconds())
	p.Labels = append(p.Labels, label)
	p.Waits = append(p.Waits, bar{label, fmt.Sprintf("%v, %.0f%%", observe.RoundDuration(sum.Waited), share), share})
}

// addHeatMap shades by the square root, so that light traffic stays visible beside heavy traffic.
func (p *page) addHeatMap(ranksPerRow int) {
	n := len(p.Labels)
	bytes, messages, accesses := make([]uint64, n*n), make([]uint64, n*n), make([]uint64, n*n)
	for from, c := range p.Counters {
		for i := 0; c != nil && i < len(c.Peers); i++ {
			if peer := &c.Peers[i]; peer.Rank >= 0 && peer.Rank < len(p.Counters) {
				row, column := from/ranksPerRow, peer.Rank/ranksPerRow
				index := row*n + column
				bytes[index] += peer.SentBytes + peer.Mapped.WrittenBytes
				bytes[column*n+row] += peer.Mapped.ReadBytes
				accesses[index] += peer.Mapped.Operations
				messages[index] += peer.SentMessages()
			}
		}
	}
	largest := slices.Max(bytes)
	p.Largest = formatBytes(largest)
	for from := range n {
		row := make([]cell, n)
		for to := range row {
			index := from*n + to
			if bytes[index]+messages[index]+accesses[index] > 0 {
				title := fmt.Sprintf("%s to %s: %s, %d messages",
					p.Labels[from], p.Labels[to], formatBytes(bytes[index]), messages[index])
				if accesses[index] > 0 {
					title += fmt.Sprintf(", %d mapped operations", accesses[index])
				}
				share := computePercent(float64(bytes[index]), float64(largest))
				row[to] = cell{title, formatBytes(bytes[index]), max(5, int(10*math.Sqrt(share)))}
			}
		}
		p.Heat = append(p.Heat, row)
	}
}

func computePercent(part, whole float64) float64 {
	if whole == 0 {
		return 0
	}
	return math.Round(1000*part/whole) / 10
}

func formatBytes(n uint64) string {
	size, units := float64(n), []string{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"}
	for ; size >= 1024; size /= 1024 {
		units = units[1:]
	}
	return strconv.FormatFloat(math.Round(size*10)/10, 'f', -1, 64) + " " + units[0]
}
