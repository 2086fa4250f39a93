// Each rank prints the sum of all ranks, and how many share its host.
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
	int rank, sum, neighbors;
	MPI_Comm host;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
	MPI_Comm_size(host, &neighbors);
	printf("%d %d %d\n", rank, sum, neighbors);
	return MPI_Finalize();
}
