module github.com/weft/weft/bench/rpc

go 1.27.0

replace (
	github.com/weft/weft => ../..
	github.com/weft/weft/weftgrpc => ../../weftgrpc
)

require (
	github.com/weft/weft v0.0.0-20270108064013-842582279bed
	github.com/weft/weft/weftgrpc v0.0.0-00010101000000-000000000000
	github.com/spf13/cobra v1.10.2
	golang.org/x/sync v0.25.0
	google.golang.org/grpc v1.86.0
	storj.io/drpc v1.1.1
)

require (
	github.com/inconshreveable/mousetrap v1.1.0 // indirect
	github.com/spf13/pflag v1.1.0 // indirect
	github.com/x448/float16 v0.8.4 // indirect
	github.com/zeebo/errs v1.2.2 // indirect
	golang.org/x/net v0.65.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
	golang.org/x/text v0.45.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260921155816-b14227669459 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)
