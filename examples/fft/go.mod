module github.com/weft/weft/examples/fft

go 1.27.0

replace github.com/weft/weft => ../..

require (
	github.com/weft/weft v0.0.0-00010101000000-000000000000
	gonum.org/v1/gonum v0.18.0
)

require (
	github.com/x448/float16 v0.8.4 // indirect
	golang.org/x/sys v0.51.0 // indirect
)
