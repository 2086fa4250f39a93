package verbs

// These mirror <infiniband/verbs.h> on 64-bit Linux. Each tag names the C
// member, and a test has the C compiler check its offset and size. A mirror of
// something that only the library allocates may omit trailing members.

type cDevice struct {
	_         [2]uintptr
	_         uint32
	transport uint32   `c:"transport_type"`
	name      [64]byte `c:"name"`
}

// cContext holds the provider's functions, which the header's inline ones call.
type cContext struct {
	_           [12]uintptr
	pollCQ      uintptr `c:"ops.poll_cq"`
	notifyCQ    uintptr `c:"ops.req_notify_cq"`
	_           [7]uintptr
	postShared  uintptr `c:"ops.post_srq_recv"`
	_           [4]uintptr
	postSend    uintptr `c:"ops.post_send"`
	postReceive uintptr `c:"ops.post_recv"`
}

type cDeviceAttr struct {
	_               [18]uint64
	maxQPRdAtom     int32 `c:"max_qp_rd_atom"`
	_               [2]int32
	maxQPInitRdAtom int32 `c:"max_qp_init_rd_atom"`
	_               [66]byte
	_               uint8
	ports           uint8 `c:"phys_port_cnt"`
}

type cPortAttr struct {
	state     uint32 `c:"state"`
	_         uint32
	mtu       MTU   `c:"active_mtu"`
	gids      int32 `c:"gid_tbl_len"`
	_         [8]uint16
	pkeys     uint16 `c:"pkey_tbl_len"`
	lid       uint16 `c:"lid"`
	_         [7]uint8
	width     uint8 `c:"active_width"`
	speed     uint8 `c:"active_speed"`
	_         uint8
	linkLayer uint8 `c:"link_layer"`
	flags     uint8 `c:"flags"`
	_         uint16
}

type cGIDEntry struct {
	_     [0]uint64
	gid   [16]byte `c:"gid"`
	index uint32   `c:"gid_index"`
	_     uint32
	kind  GIDKind `c:"gid_type"`
	_     uint32
}

type cMR struct {
	_      [4]uintptr
	_      uint32
	local  uint32 `c:"lkey"`
	remote uint32 `c:"rkey"`
}

type cChannel struct {
	_  uintptr
	fd int32 `c:"fd"`
}

type cSRQInitAttr struct {
	_      uintptr
	maxWR  uint32 `c:"attr.max_wr"`
	maxSGE uint32 `c:"attr.max_sge"`
	_      uint32
}

type cQP struct {
	_      [6]uintptr
	_      uint32
	number uint32 `c:"qp_num"`
}

type cQPInitAttr struct {
	_          uintptr
	sendCQ     uintptr `c:"send_cq"`
	recvCQ     uintptr `c:"recv_cq"`
	srq        uintptr `c:"srq"`
	maxSendWR  uint32  `c:"cap.max_send_wr"`
	maxRecvWR  uint32  `c:"cap.max_recv_wr"`
	maxSendSGE uint32  `c:"cap.max_send_sge"`
	maxRecvSGE uint32  `c:"cap.max_recv_sge"`
	maxInline  uint32  `c:"cap.max_inline_data"`
	kind       uint32  `c:"qp_type"`
	_          int32
}

type cQPAttr struct {
	_               [0]uint64
	state           uint32 `c:"qp_state"`
	_               uint32
	mtu             MTU `c:"path_mtu"`
	_               [2]uint32
	receivePSN      uint32 `c:"rq_psn"`
	sendPSN         uint32 `c:"sq_psn"`
	peerNumber      uint32 `c:"dest_qp_num"`
	access          Access `c:"qp_access_flags"`
	_               [5]uint32
	peerGID         [16]byte `c:"ah_attr.grh.dgid"`
	_               uint32
	gidIndex        uint8 `c:"ah_attr.grh.sgid_index"`
	hopLimit        uint8 `c:"ah_attr.grh.hop_limit"`
	trafficClass    uint8 `c:"ah_attr.grh.traffic_class"`
	_               uint8
	peerLID         uint16 `c:"ah_attr.dlid"`
	serviceLevel    uint8  `c:"ah_attr.sl"`
	_               [2]uint8
	global          uint8 `c:"ah_attr.is_global"`
	pathPort        uint8 `c:"ah_attr.port_num"`
	_               [33]uint8
	pkeyIndex       uint16 `c:"pkey_index"`
	_               [4]uint8
	maxRdAtomic     uint8 `c:"max_rd_atomic"`
	maxDestRdAtomic uint8 `c:"max_dest_rd_atomic"`
	minRNRTimer     uint8 `c:"min_rnr_timer"`
	port            uint8 `c:"port_num"`
	timeout         uint8 `c:"timeout"`
	retries         uint8 `c:"retry_cnt"`
	rnrRetries      uint8 `c:"rnr_retry"`
	_               [2]uint8
	_               uint32
}

// SGE is a scatter/gather entry: a range of registered memory.
type SGE struct {
	Address uint64 `c:"addr"`
	Length  uint32 `c:"length"`
	Key     uint32 `c:"lkey"`
}

// SendWR is a work request to send, write or read. The provider has copied it once it is posted.
type SendWR struct {
	ID            uint64  `c:"wr_id"`
	Next          *SendWR `c:"next"`
	SGE           *SGE    `c:"sg_list"`
	SGECount      int32   `c:"num_sge"`
	Opcode        Opcode  `c:"opcode"`
	Flags         Flags   `c:"send_flags"`
	_             uint32
	RemoteAddress uint64 `c:"wr.rdma.remote_addr"`
	RemoteKey     uint32 `c:"wr.rdma.rkey"`
	_             [9]uint64
}

// RecvWR is a work request to receive one message.
type RecvWR struct {
	ID       uint64  `c:"wr_id"`
	Next     *RecvWR `c:"next"`
	SGE      *SGE    `c:"sg_list"`
	SGECount int32   `c:"num_sge"`
}

// Completion is a work completion. Unless Status is Success, Length is undefined.
type Completion struct {
	ID       uint64 `c:"wr_id"`
	Status   Status `c:"status"`
	_        [2]uint32
	Length   uint32 `c:"byte_len"`
	_        uint32
	QPNumber uint32 `c:"qp_num"`
	_        [2]uint64
}
