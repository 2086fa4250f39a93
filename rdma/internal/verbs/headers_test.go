//go:build softroce

package verbs

import (
	"reflect"
	"testing"

	"github.com/weft/weft/internal/ccall/mirrortest"
)

// mirrors gives each mirror's C struct, and whether it has to be as long.
var mirrors = map[reflect.Type]mirrortest.Struct{
	reflect.TypeFor[cDevice]():      {Name: "ibv_device"},
	reflect.TypeFor[cContext]():     {Name: "ibv_context"},
	reflect.TypeFor[cMR]():          {Name: "ibv_mr"},
	reflect.TypeFor[cChannel]():     {Name: "ibv_comp_channel"},
	reflect.TypeFor[cQP]():          {Name: "ibv_qp"},
	reflect.TypeFor[cDeviceAttr]():  {Name: "ibv_device_attr", Whole: true},
	reflect.TypeFor[cPortAttr]():    {Name: "ibv_port_attr", Whole: true},
	reflect.TypeFor[cGIDEntry]():    {Name: "ibv_gid_entry", Whole: true},
	reflect.TypeFor[cSRQInitAttr](): {Name: "ibv_srq_init_attr", Whole: true},
	reflect.TypeFor[cQPInitAttr]():  {Name: "ibv_qp_init_attr", Whole: true},
	reflect.TypeFor[cQPAttr]():      {Name: "ibv_qp_attr", Whole: true},
	reflect.TypeFor[SGE]():          {Name: "ibv_sge", Whole: true},
	reflect.TypeFor[SendWR]():       {Name: "ibv_send_wr", Whole: true},
	reflect.TypeFor[RecvWR]():       {Name: "ibv_recv_wr", Whole: true},
	reflect.TypeFor[Completion]():   {Name: "ibv_wc", Whole: true},
}

var constants = map[string]uint64{
	"WR_RDMA_WRITE": uint64(Write), "WR_SEND": uint64(Send), "WR_RDMA_READ": uint64(Read),
	"SEND_FENCE": uint64(Fence), "SEND_SIGNALED": uint64(Signaled), "SEND_INLINE": uint64(Inline),
	"ACCESS_LOCAL_WRITE": uint64(LocalWrite), "ACCESS_REMOTE_WRITE": uint64(RemoteWrite), "ACCESS_REMOTE_READ": uint64(RemoteRead),
	"GID_TYPE_IB": uint64(InfiniBand), "GID_TYPE_ROCE_V1": uint64(RoCEv1), "GID_TYPE_ROCE_V2": uint64(RoCEv2),
	"MTU_1024": uint64(MTU1024), "WC_SUCCESS": uint64(Success), "ACCESS_RELAXED_ORDERING": uint64(RelaxedOrdering),
	"WC_LOC_PROT_ERR": uint64(localProtectionError), "WC_REM_ACCESS_ERR": uint64(remoteAccessError),
	"WC_RETRY_EXC_ERR": uint64(RetryExceeded),
	"TRANSPORT_IB":     transportInfiniBand, "PORT_ACTIVE": portActive, "LINK_LAYER_ETHERNET": linkEthernet,
	"QPF_GRH_REQUIRED": portNeedsGRH, "QPT_RC": reliableConnection,
	"QPS_RESET": stateReset, "QPS_INIT": stateInit, "QPS_RTR": stateRTR, "QPS_RTS": stateRTS, "QPS_ERR": stateError,
	"QP_STATE": maskState, "QP_ACCESS_FLAGS": maskAccessFlags, "QP_PKEY_INDEX": maskPKeyIndex, "QP_PORT": maskPort,
	"QP_AV": maskAV, "QP_PATH_MTU": maskPathMTU, "QP_TIMEOUT": maskTimeout, "QP_RETRY_CNT": maskRetryCount,
	"QP_RNR_RETRY": maskRNRRetry, "QP_RQ_PSN": maskRQPSN, "QP_MAX_QP_RD_ATOMIC": maskMaxRdAtomic,
	"QP_MIN_RNR_TIMER": maskMinRNRTimer, "QP_SQ_PSN": maskSQPSN, "QP_MAX_DEST_RD_ATOMIC": maskMaxDestRdAtomic,
	"QP_DEST_QPN": maskDestQPN,
}

func TestMirrorsMatchTheHeaders(t *testing.T) {
	mirrortest.Compare(t, []string{"infiniband/verbs.h"}, mirrors, "IBV_", constants)
}
