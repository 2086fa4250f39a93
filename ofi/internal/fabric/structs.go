package fabric

// Mirrors of libfabric's structs, as of API 1.17. The tag "c" names each member, and a test compares them with the headers.
// Later versions only add members at the end, so libfabric allocates every struct that it may read further.

// cObject is the start of every object.
type cObject struct {
	_   [2]uintptr
	ops *cObjectOps `c:"ops"`
}

type cObjectOps struct {
	_       uintptr
	close   uintptr `c:"close"`
	bind    uintptr `c:"bind"`
	control uintptr `c:"control"`
}

type cFabric struct {
	_   cObject
	ops *cFabricOps `c:"ops"`
}

type cFabricOps struct {
	_       uintptr
	domain  uintptr `c:"domain"`
	_       [3]uintptr
	tryWait uintptr `c:"trywait"`
}

type cDomain struct {
	_   cObject
	ops *cDomainOps `c:"ops"`
	mr  *cMROps     `c:"mr"`
}

type cDomainOps struct {
	_        uintptr
	openAV   uintptr `c:"av_open"`
	openCQ   uintptr `c:"cq_open"`
	endpoint uintptr `c:"endpoint"`
}

type cMROps struct {
	_                      uintptr
	register               uintptr `c:"reg"`
	_                      uintptr
	registerWithAttributes uintptr `c:"regattr"`
}

// cMRAttr ends with space for the members of later versions. ranges points to a cIOVec or a cDMABuf.
type cMRAttr struct {
	ranges     uintptr `c:"mr_iov"`
	rangeCount int     `c:"iov_count"`
	access     Access  `c:"access"`
	_          uint64
	key        uint64 `c:"requested_key"`
	_          [3]uintptr
	deviceKind int32 `c:"iface"`
	_          int32
	device     int32 `c:"device.cuda"`
	_          [17]uint32
}

// cDMABuf is of API 1.20. base is the address of the start of the file.
type cDMABuf struct {
	descriptor int32   `c:"fd"`
	offset     int     `c:"offset"`
	length     int     `c:"len"`
	base       uintptr `c:"base_addr"`
}

type cMR struct {
	_          cObject
	descriptor uintptr `c:"mem_desc"`
	key        uint64  `c:"key"`
}

type cAV struct {
	_   cObject
	ops *cAVOps `c:"ops"`
}

type cAVOps struct {
	_      uintptr
	insert uintptr `c:"insert"`
}

type cAVAttr struct {
	kind int32 `c:"type"`
	_    [11]uint32
}

type cCQ struct {
	_   cObject
	ops *cCQOps `c:"ops"`
}

type cCQOps struct {
	_         uintptr
	read      uintptr `c:"read"`
	_         uintptr
	readError uintptr `c:"readerr"`
}

type cCQAttr struct {
	size       uint64 `c:"size"`
	_          uint64
	format     int32 `c:"format"`
	waitObject int32 `c:"wait_obj"`
	_          [2]uint64
}

// Completion reports an operation that has succeeded.
type Completion struct {
	// Request is the address of the operation's Request.
	Request uintptr `c:"op_context"`
	_       uint64
	// Length is that of a received message.
	Length int `c:"len"`
}

type cErrorEntry struct {
	request uintptr `c:"op_context"`
	_       [6]uint64
	code    int32 `c:"err"`
	_       [5]uint32
}

type cEndpoint struct {
	_       cObject
	ops     *cEndpointOps `c:"ops"`
	cm      *cCMOps       `c:"cm"`
	message *cMessageOps  `c:"msg"`
	rma     *cRMAOps      `c:"rma"`
}

type cEndpointOps struct {
	_         [2]uintptr
	getOption uintptr `c:"getopt"`
	setOption uintptr `c:"setopt"`
}

type cCMOps struct {
	_       [2]uintptr
	getName uintptr `c:"getname"`
}

type cMessageOps struct {
	_       uintptr
	receive uintptr `c:"recv"`
	_       [2]uintptr
	send    uintptr `c:"send"`
	_       [2]uintptr
	inject  uintptr `c:"inject"`
}

type cRMAOps struct {
	_     [3]uintptr
	read  uintptr `c:"readmsg"`
	_     [2]uintptr
	write uintptr `c:"writemsg"`
}

type cContext struct {
	_ [8]uintptr
}

type cIOVec struct {
	base   uintptr `c:"iov_base"`
	length int     `c:"iov_len"`
}

type cRemoteRange struct {
	address uint64 `c:"addr"`
	length  int    `c:"len"`
	key     uint64 `c:"key"`
}

type cRMAMessage struct {
	local       *cIOVec       `c:"msg_iov"`
	descriptor  *uintptr      `c:"desc"`
	localCount  int           `c:"iov_count"`
	peer        Address       `c:"addr"`
	remote      *cRemoteRange `c:"rma_iov"`
	remoteCount int           `c:"rma_iov_count"`
	request     uintptr       `c:"context"`
	_           uint64
}

type cInfo struct {
	next          *cInfo `c:"next"`
	capabilities  uint64 `c:"caps"`
	mode          uint64 `c:"mode"`
	addressFormat uint32 `c:"addr_format"`
	sourceLength  int    `c:"src_addrlen"`
	_             uint64
	source        *byte `c:"src_addr"`
	_             [2]uintptr
	tx            *cTxAttr       `c:"tx_attr"`
	rx            *cRxAttr       `c:"rx_attr"`
	endpoint      *cEndpointAttr `c:"ep_attr"`
	domain        *cDomainAttr   `c:"domain_attr"`
	fabric        *cFabricAttr   `c:"fabric_attr"`
	nic           *cNIC          `c:"nic"`
}

type cTxAttr struct {
	_            [5]uint64
	injectSize   int `c:"inject_size"`
	size         int `c:"size"`
	_            [2]uint64
	trafficClass uint32 `c:"tclass"`
}

type cRxAttr struct {
	_    [6]uint64
	size int `c:"size"`
}

type cEndpointAttr struct {
	kind           int32 `c:"type"`
	_              [2]uint32
	maxMessageSize uint64 `c:"max_msg_size"`
}

type cDomainAttr struct {
	_                  uintptr
	name               *byte `c:"name"`
	threading          int32 `c:"threading"`
	_                  int32
	progress           int32 `c:"data_progress"`
	resourceManagement int32 `c:"resource_mgmt"`
	avKind             int32 `c:"av_type"`
	mrMode             int32 `c:"mr_mode"`
	keySize            int   `c:"mr_key_size"`
	_                  [17]uint64
	trafficClass       uint32 `c:"tclass"`
}

type cFabricAttr struct {
	_        uintptr
	name     *byte `c:"name"`
	provider *byte `c:"prov_name"`
}

type cNIC struct {
	_    cObject
	_    uintptr
	bus  *cBusAttr  `c:"bus_attr"`
	link *cLinkAttr `c:"link_attr"`
}

type cBusAttr struct {
	kind     int32  `c:"bus_type"`
	domain   uint16 `c:"attr.pci.domain_id"`
	bus      uint8  `c:"attr.pci.bus_id"`
	device   uint8  `c:"attr.pci.device_id"`
	function uint8  `c:"attr.pci.function_id"`
}

type cLinkAttr struct {
	_     [2]uintptr
	speed uint64 `c:"speed"`
	state int32  `c:"state"`
}
